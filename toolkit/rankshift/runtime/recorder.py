"""Writes each step's archive, metrics and progress line, off the coordinator's thread."""

import logging
import threading
import time
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from rankshift.config import Config
from rankshift.runtime.failure import Failures
from rankshift.storage import files, trajectories
from rankshift.storage.run_folder import RunFolder
from rankshift.storage.trajectories import Group
from rankshift.train.advantages import mean_and_std
from rankshift.train.batching import train_tokens

log = logging.getLogger("rankshift")


def sample_metrics(groups: list[Group]) -> dict[str, Any]:
    """What the samples alone say about a step, under TRL's names."""
    samples = [sample for group in groups for sample in group.samples]
    rewards = [sample.reward for sample in samples if sample.reward is not None]
    lengths = [len(sample.ids) for sample in samples]
    flat = [not train_tokens(group) for group in groups]
    reward, reward_std = mean_and_std(rewards) if rewards else (None, None)
    return {
        "reward": reward,
        "reward_std": reward_std,
        "frac_reward_zero_std": sum(flat) / len(groups),
        "completions/mean_length": sum(lengths) / len(samples),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": sum(not sample.ended for sample in samples) / len(samples),
        "policy_version": groups[0].version,
    }


@dataclass
class StepRecord:
    """What the coordinator's thread has heard about a step."""

    metrics: dict[str, Any] = field(default_factory=dict)
    timeouts: int = 0
    score_seconds: dict[int, float] = field(default_factory=dict)
    moves: list[dict[str, Any]] = field(default_factory=list)


class Recorder:
    def __init__(self, config: Config, first_step: int, failures: Failures) -> None:
        self._config, self._failures, self._folder = config, failures, RunFolder(config.output)
        self._queue: SimpleQueue[tuple[int, list[bytes], StepRecord, float]] = SimpleQueue()
        self._recorded, self._changed = first_step, threading.Condition()
        self._last_end = time.perf_counter()
        threading.Thread(target=self._serve, daemon=True).start()

    def record(self, step: int, segments: list[bytes], record: StepRecord) -> None:
        """Call it for each step in order, as the step ends."""
        began, self._last_end = self._last_end, time.perf_counter()
        self._queue.put((step, segments, record, self._last_end - began))

    def wait_for(self, steps: int) -> None:
        """Return once that many steps are on disk."""
        with self._changed:
            self._changed.wait_for(lambda: self._recorded >= steps)

    def _serve(self) -> None:
        with self._failures.end_the_job():
            while self._recorded < self._config.steps:
                self._write(*self._queue.get())
                with self._changed:
                    self._recorded += 1
                    self._changed.notify_all()

    def _write(self, step: int, segments: list[bytes], record: StepRecord, seconds: float) -> None:
        groups = [group for segment in segments for group in trajectories.decode(segment)]
        files.write_bytes(self._folder.archive(step), trajectories.encode(groups))
        line = {"step": step} | sample_metrics(groups) | record.metrics
        line |= {"reward_timeouts": record.timeouts, "step_time": seconds}
        scoring = [round(record.score_seconds[group.position], 4) for group in groups]
        schedule = {"step": step, "moves": record.moves, "score_seconds": scoring}
        files.append_line(self._folder.schedule, schedule)
        files.append_line(self._folder.metrics, line)
        reward = "none" if line["reward"] is None else f"{line['reward']:.3f}"
        log.info(
            f"step {step + 1}/{self._config.steps}  reward {reward}  loss {line['loss']:.4f}  "
            f"length {line['completions/mean_length']:.1f}  trainers {line['trainers']}  "
            f"{line['step_time']:.1f} s"
        )
        if line["reward_timeouts"]:
            log.warning(
                "%d samples are unscored: their rewards timed out.", line["reward_timeouts"]
            )
