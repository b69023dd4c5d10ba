"""Writes each step's metrics and progress line once its archives are whole, in its own thread."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from rankshift.comm.messages import Archive, ScoredGroup
from rankshift.config import Config
from rankshift.errors import JobError
from rankshift.hub.alarms import Alarms
from rankshift.hub.archiving import ArchiveContents, Archiving
from rankshift.hub.lost import LostSteps, causes_of, warn_of
from rankshift.hub.metrics import Line, age_metrics, eval_metrics, sample_metrics, update_metrics
from rankshift.hub.tasks import TrainingTasks
from rankshift.hub.trackers import Trackers
from rankshift.printing import log
from rankshift.samples.summary import GroupSummary
from rankshift.schedule.messages import BatchId, Kind
from rankshift.schedule.state import Plan
from rankshift.storage import files
from rankshift.storage.run_folder import RunFolder


@dataclass
class StepRecord:
    """What the coordinator's thread has heard about a step."""

    updates: list[Line] = field(default_factory=list)
    moves: list[dict[str, Any]] = field(default_factory=list)
    is_closed: bool = False
    groups: list[ScoredGroup] = field(default_factory=list)
    """In the step's order, once it is closed."""
    dropped: list[ScoredGroup] = field(default_factory=list)
    unwritten_parts: int = 0
    is_archived: threading.Event = field(default_factory=threading.Event)
    held_out_losses: dict[BatchId, float] = field(default_factory=dict)

    @property
    def is_measured(self) -> bool:
        """Whether the loss of each of its held-out micro-batches has been reported."""
        held_out = (each.event for each in self.groups if each.event.group.kind is Kind.EVALUATION)
        return len(self.held_out_losses) == sum(len(event.batches) for event in held_out)

    def of(self, kind: Kind, source: int = 0) -> list[ScoredGroup]:
        """Its training groups, or those of one held-out set."""
        return [
            each
            for each in self.groups
            if each.event.group.kind is kind and each.event.group.source == source
        ]


def _summaries(groups: list[ScoredGroup]) -> list[GroupSummary]:
    return [group.summary for group in groups]


def _shown(value: float | None, digits: int) -> str:
    return "none" if value is None else f"{value:.{digits}f}"


class Recorder:
    def __init__(
        self,
        config: Config,
        plan: Plan,
        archiving: Archiving,
        tasks: TrainingTasks | None,
        guard: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """A replay has no `tasks`. `guard` wraps the thread's work."""
        self._config = config
        self._plan = plan
        self._archiving = archiving
        self._tasks = tasks
        self._training_sets = config.training_sets
        self._guard = guard
        self._eval_sets = config.eval_sets
        self._folder = RunFolder(config.output)
        earlier = self._folder.read_metrics()
        self.trackers = Trackers(config)
        self._alarms = Alarms(config, earlier)
        self._lost_steps = LostSteps(config, earlier)
        self._tokens = earlier[-1].get("num_tokens", 0) if earlier else 0
        self._passed_over = set(plan.passed_over)
        self._frontier = plan.first_step * plan.groups_per_step + len(plan.passed_over)
        self._queue: SimpleQueue[tuple[int, StepRecord, float]] = SimpleQueue()
        self._recorded = plan.first_step
        self._changed = threading.Condition()

    def start(self) -> None:
        self._last_end = time.perf_counter()
        threading.Thread(target=self._serve, daemon=True).start()

    def errands(self, step: int, record: StepRecord) -> list[tuple[int, Archive]]:
        """What the nodes must write of a step that has been closed, each with its rank."""
        archives = self._archives(step, record)
        return [errand for each in archives for errand in self._archiving.errands(step, each)]

    def record(self, step: int, record: StepRecord) -> None:
        """Call it for each step in order, as the step ends."""
        began = self._last_end
        self._last_end = time.perf_counter()
        self._queue.put((step, record, self._last_end - began))

    def wait_for(self, steps: int) -> tuple[int, ...]:
        """Wait until that many steps are on disk. Returns the places that they have passed over."""
        with self._changed:
            self._changed.wait_for(lambda: self._recorded >= steps)
        return tuple(sorted(self._passed_over))

    def _version_evaluated_in(self, step: int) -> int:
        return max(0, step - self._plan.version_lag)

    def _archives(self, step: int, record: StepRecord) -> list[ArchiveContents]:
        """An evaluation is filed under the version that it measures."""
        folder = self._folder
        version = self._version_evaluated_in(step)
        archives = [
            ArchiveContents(folder.archive(step), step, record.of(Kind.TRAINING)),
            ArchiveContents(folder.archive(step, "dropped"), step, record.dropped),
        ]
        for source, name in enumerate(self._eval_sets):
            groups = record.of(Kind.EVALUATION, source)
            archives.append(ArchiveContents(folder.archive(version, "eval", name), version, groups))
        return [each for each in archives if each.groups]

    def _serve(self) -> None:
        with self._guard():
            while self._recorded < self._plan.end:
                step, record, seconds = self._queue.get()
                record.is_archived.wait()
                for contents in self._archives(step, record):
                    self._archiving.commit(contents)
                if self._plan.count(step, Kind.EVALUATION):
                    self._write_evaluation(record, self._version_evaluated_in(step))
                if self._plan.count(step, Kind.TRAINING):
                    self._write_step(step, record, seconds)
                with self._changed:
                    self._recorded += 1
                    self._changed.notify_all()

    def _write_step(self, step: int, record: StepRecord, seconds: float) -> None:
        self._note_trained(record.of(Kind.TRAINING))
        groups = _summaries(record.of(Kind.TRAINING))
        self._write_schedule(step, record, groups)
        self._tokens += sum(
            g.heading.prompt_length + s.trained_tokens for g in groups for s in g.samples
        )
        causes = causes_of(groups + _summaries(record.dropped))
        line = {"step": step} | sample_metrics(list(self._training_sets.values()), groups)
        line |= update_metrics(record.updates) | age_metrics(step, groups)
        if self._plan.max_redraws:
            line["groups_dropped"] = len(record.dropped)
        line["lost_samples"] = len(causes)
        line["epoch"] = self._tasks.epoch(step + 1) if self._tasks else None
        line["num_tokens"] = self._tokens
        line["step_time"] = seconds
        line |= self._metrics_by_set(step, record, lambda view, own: sample_metrics([view], own))
        line = self._append(self._folder.metrics, line)
        goal = "teacher_kl" if line["reward"] is None and "teacher_kl" in line else "reward"
        log.info(
            f"step {step + 1}/{self._config.steps}  {goal} {_shown(line[goal], 3)}  "
            f"loss {_shown(line['loss'], 4)}  length {line['completions/mean_length']:.1f}  "
            f"trainers {line['trainers']}  {line['step_time']:.1f} s"
        )
        self._alarms.check(line)
        self._lost_steps.check(line, causes)

    def _metrics_by_set(
        self, step: int, record: StepRecord, describe: Callable[[Config, list[GroupSummary]], Line]
    ) -> Line:
        """Return each named set's metrics. `describe` gets a set's view and its trained groups."""
        groups = _summaries(record.of(Kind.TRAINING))
        dropped = Counter(group.summary.heading.set_name for group in record.dropped)
        line: Line = {}
        for name in self._config.data.sets:
            own = [group for group in groups if group.heading.set_name == name]
            found: Line = {"share": len(own) / len(groups)}
            if self._tasks:
                found["weight"] = self._tasks.mixture.shares(step)[name]
                found["epoch"] = self._tasks.epoch(step + 1, name)
            if self._plan.max_redraws:
                found["groups_dropped"] = dropped[name]
            if own:
                found |= describe(self._training_sets[name], own)
            line |= {f"sets/{name}/{key}": value for key, value in found.items()}
        return line

    def _write_schedule(self, step: int, record: StepRecord, groups: list[GroupSummary]) -> None:
        line = {
            "step": step,
            "moves": record.moves,
            "score_seconds": [round(group.score_seconds, 4) for group in groups],
            "tool_seconds": [
                g.counts["tool_ms"] / 1e3 / (g.counts["answers"] or 1) for g in groups
            ],
        }
        files.append_line(self._folder.schedule, line)

    def _note_trained(self, groups: list[ScoredGroup]) -> None:
        names = [group.event.group for group in groups]
        places = {name.step * self._plan.groups_per_step + name.position for name in names}
        begun = range(self._frontier, max(self._frontier, max(places) + 1))
        self._passed_over = {*self._passed_over, *begun} - places
        self._frontier = begun.stop

    def _write_evaluation(self, record: StepRecord, version: int) -> None:
        line: Line = {"step": version}
        causes: list[str] = []
        samples = 0
        for source, (name, view) in enumerate(self._eval_sets.items()):
            groups = _summaries(record.of(Kind.EVALUATION, source))
            found = eval_metrics(view, groups)
            prefix = f"eval_{name}_" if name else "eval_"
            line |= {prefix + key: value for key, value in found.items()}
            passes = "  ".join(f"{key} {found[key]:.3f}" for key in found if "pass@" in key)
            reward = _shown(found["reward"], 3)
            count = sum(len(group.samples) for group in groups)
            lost = f"  lost {found['lost_samples']} of {count}" if found["lost_samples"] else ""
            title = f"{name or 'evaluation'} after {version} steps"
            log.info(f"{title}  reward {reward}  {passes}{lost}")
            causes += causes_of(groups)
            samples += count
        # Before the line is written, since a restart would take that for a finished evaluation.
        if self._config.eval.only and len(causes) == samples:
            raise JobError(f"every sample was lost. The first, because {causes[0]}")
        warn_of(causes, f"in the evaluation after {version} steps")
        self._append(self._folder.evaluations, line)

    def _append(self, path: Path, line: Line) -> Line:
        # JSON has no NaN.
        line = {k: v if v is None or math.isfinite(v) else None for k, v in line.items()}
        files.append_line(path, line)
        self.trackers.write(line)
        return line
