"""Writes each step's archive, metrics and progress line, off the coordinator's thread."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from rankshift.config import Config
from rankshift.errors import JobError
from rankshift.hub.alarms import Alarms
from rankshift.hub.lost import LostSteps, causes_of, warn_of
from rankshift.hub.metrics import (
    GroupFacts,
    Line,
    age_metrics,
    eval_metrics,
    sample_metrics,
    update_metrics,
)
from rankshift.hub.trackers import Trackers
from rankshift.printing import log
from rankshift.samples import Group
from rankshift.schedule.messages import GroupId, Kind
from rankshift.schedule.state import Plan
from rankshift.storage import files, trajectories
from rankshift.storage.run_folder import RunFolder

Segments = dict[GroupId, tuple[bytes, GroupFacts]]


@dataclass
class StepRecord:
    """What the coordinator's thread has heard about a step."""

    updates: list[Line] = field(default_factory=list)
    groups: Segments | None = None
    """In the step's order, once the step is closed."""
    dropped: Segments = field(default_factory=dict)
    moves: list[dict[str, Any]] = field(default_factory=list)

    def of(self, kind: Kind, source: int = 0) -> Segments:
        return {
            g: each
            for g, each in (self.groups or {}).items()
            if (g.kind, g.source) == (kind, source)
        }


def _unpack(segments: Segments, step: int) -> tuple[list[Group], list[GroupFacts]]:
    groups = [trajectories.decode(segment)[0] for segment, _ in segments.values()]
    filed = [replace(group, step=step, position=at) for at, group in enumerate(groups)]
    return filed, [facts for _, facts in segments.values()]


def _shown(value: float | None, digits: int) -> str:
    return "none" if value is None else f"{value:.{digits}f}"


class Recorder:
    def __init__(
        self,
        config: Config,
        plan: Plan,
        rows: int | None,
        guard: Callable[[], Any],
        data_offset: int = 0,
    ) -> None:
        """`rows` is how many the data has. `guard` is a context around the thread's work.

        `data_offset` is added to a group's place in the run to give its place in the data.
        """
        self._data_offset = data_offset
        self._config, self._plan, self._rows, self._guard = config, plan, rows, guard
        self._folder = RunFolder(config.output)
        earlier = self._folder.read_metrics()
        self._alarms, self.trackers = Alarms(config, earlier), Trackers(config)
        self._lost_steps = LostSteps(config, earlier)
        self._tokens = [{}, *earlier][-1].get("num_tokens", 0)
        self._passed_over = set(plan.passed_over)
        self._frontier = plan.first_step * plan.groups_per_step + len(plan.passed_over)
        self._queue: SimpleQueue[tuple[int, StepRecord, float]] = SimpleQueue()
        self._recorded, self._changed = plan.first_step, threading.Condition()

    def start(self) -> None:
        self._last_end = time.perf_counter()
        threading.Thread(target=self._serve, daemon=True).start()

    def record(self, step: int, record: StepRecord) -> None:
        """Call it for each step in order, as the step ends."""
        began, self._last_end = self._last_end, time.perf_counter()
        self._queue.put((step, record, self._last_end - began))

    def wait_for(self, steps: int) -> tuple[int, ...]:
        """Wait until that many steps are on disk. Returns the places that they have passed over."""
        with self._changed:
            self._changed.wait_for(lambda: self._recorded >= steps)
        return tuple(sorted(self._passed_over))

    def _serve(self) -> None:
        with self._guard():
            while self._recorded < self._plan.end:
                step, record, seconds = self._queue.get()
                if self._plan.count(step, Kind.EVALUATION):
                    # An evaluation is filed under the version that it measures.
                    version = max(0, step - self._plan.version_lag)
                    self._write_evaluation(record, version)
                if self._plan.count(step, Kind.TRAINING):
                    self._write_step(step, record, seconds)
                with self._changed:
                    self._recorded += 1
                    self._changed.notify_all()

    def _write_step(self, step: int, record: StepRecord, seconds: float) -> None:
        groups, facts = _unpack(segments := record.of(Kind.TRAINING), step)
        self._note_trained(list(segments))
        if record.dropped:
            dropped = trajectories.encode(_unpack(record.dropped, step)[0])
            files.write_bytes(self._folder.archive(step, "dropped"), dropped)
        files.write_bytes(self._folder.archive(step), trajectories.encode(groups))
        self._tokens += sum(len(g.prompt_ids) + s.sampled_tokens for g in groups for s in g.samples)
        ours = update_metrics(record.updates) | age_metrics(step, groups, facts)
        if self._plan.max_redraws:
            ours["groups_dropped"] = len(record.dropped)
        causes = causes_of([*facts, *(each for _, each in record.dropped.values())])
        ours |= {
            "lost_samples": len(causes),
            "step": step,
            "epoch": self._rows and ((step + 1) * len(groups) + self._data_offset) / self._rows,
            "num_tokens": self._tokens,
            "step_time": seconds,
        }
        schedule = {
            "step": step,
            "moves": record.moves,
            "score_seconds": [round(each.score_seconds, 4) for each in facts],
            "tool_seconds": [f.counts["tool_ms"] / 1e3 / (f.counts["answers"] or 1) for f in facts],
        }
        files.append_line(self._folder.schedule, schedule)
        line = {"step": step} | sample_metrics(self._config, groups, facts) | ours
        line = self._append(self._folder.metrics, line)
        goal = "teacher_kl" if line["reward"] is None and "teacher_kl" in line else "reward"
        log.info(
            f"step {step + 1}/{self._config.steps}  {goal} {_shown(line[goal], 3)}  "
            f"loss {_shown(line['loss'], 4)}  length {line['completions/mean_length']:.1f}  "
            f"trainers {line['trainers']}  {line['step_time']:.1f} s"
        )
        self._alarms.check(line)
        self._lost_steps.check(line, causes)

    def _note_trained(self, groups: list[GroupId]) -> None:
        places = {group.step * self._plan.groups_per_step + group.position for group in groups}
        begun = range(self._frontier, max(self._frontier, max(places) + 1))
        self._passed_over, self._frontier = {*self._passed_over, *begun} - places, begun.stop

    def _write_evaluation(self, record: StepRecord, version: int) -> None:
        line: Line = {"step": version}
        causes: list[str] = []
        samples = 0
        for source, (name, view) in enumerate(self._config.eval_sets.items()):
            groups, facts = _unpack(record.of(Kind.EVALUATION, source), version)
            image, found = trajectories.encode(groups), eval_metrics(view, groups, facts)
            files.write_bytes(self._folder.archive(version, "eval", name), image)
            line |= {f"eval_{name and f'{name}_'}{key}": value for key, value in found.items()}
            passes = "  ".join(f"{key} {found[key]:.3f}" for key in found if "pass@" in key)
            reward = _shown(found["reward"], 3)
            count = sum(len(group.samples) for group in groups)
            lost = f"  lost {found['lost_samples']} of {count}" if found["lost_samples"] else ""
            title = f"{name or 'evaluation'} after {version} steps"
            log.info(f"{title}  reward {reward}  {passes}{lost}")
            causes += causes_of(facts)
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
