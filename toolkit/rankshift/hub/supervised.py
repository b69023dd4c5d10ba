"""The record of a supervised run, which has losses where any other has rewards."""

import math
from statistics import fmean

from rankshift.hub.metrics import Line, update_metrics
from rankshift.hub.recorder import Recorder, StepRecord
from rankshift.printing import log
from rankshift.samples.summary import GroupSummary
from rankshift.schedule.messages import Kind

# The trainer counts these for any loss, and they speak of a sampler.
_OF_A_SAMPLER = ("clip_ratio/", "sampling/")


def _lengths(groups: list[GroupSummary]) -> Line:
    lengths = [sample.trained_tokens for group in groups for sample in group.samples]
    return {"completions/mean_length": fmean(lengths)}


class SupervisedRecorder(Recorder):
    def _write_step(self, step: int, record: StepRecord, seconds: float) -> None:
        groups = [each.summary for each in record.of(Kind.TRAINING)]
        self._write_schedule(step, record, groups)
        self._tokens += sum(group.counts["tokens"] for group in groups)
        found = update_metrics(record.updates)
        line: Line = {"step": step}
        line |= {name: found[name] for name in found if not name.startswith(_OF_A_SAMPLER)}
        line |= _lengths(groups)
        line["epoch"] = self._tasks.epoch(step + 1) if self._tasks else None
        line["num_tokens"] = self._tokens
        line["step_time"] = seconds
        line |= self._metrics_by_set(step, record, lambda _, own: _lengths(own))
        line = self._append(self._folder.metrics, line)
        loss = math.nan if line["loss"] is None else line["loss"]
        log.info(
            f"step {step + 1}/{self._config.steps}  loss {loss:.4f}  "
            f"length {line['completions/mean_length']:.1f}  trainers {line['trainers']}  "
            f"{seconds:.1f} s"
        )
        self._alarms.check_finite(line)

    def _write_evaluation(self, record: StepRecord, version: int) -> None:
        line: Line = {"step": version}
        for source, name in enumerate(self._eval_sets):
            groups = record.of(Kind.EVALUATION, source)
            tokens = sum(each.trained_tokens for g in groups for each in g.summary.samples)
            losses = record.held_out_losses.items()
            loss = math.fsum(own for batch, own in losses if batch.group.source == source) / tokens
            prefix = f"eval_{name}_" if name else "eval_"
            line[f"{prefix}loss"] = loss
            log.info(f"{name or 'evaluation'} after {version} steps  loss {loss:.4f}")
        self._append(self._folder.evaluations, line)
