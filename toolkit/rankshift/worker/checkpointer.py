"""Saves and restores the state of a job, on all ranks at once.

The state changes only in an update. So a thread writes it from where it lies, and only the next
update may have to wait.
"""

import os
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from threading import Thread

import torch

from rankshift.comm.failure import Failures
from rankshift.comm.world import World
from rankshift.config import Config
from rankshift.errors import JobError
from rankshift.hub.start import Origin
from rankshift.models.module import Model
from rankshift.offload.subgroups import MOMENTS, Subgroup
from rankshift.printing import log
from rankshift.storage import checkpoints
from rankshift.storage.checkpoints import Checkpoint, Position
from rankshift.storage.run_folder import RunFolder
from rankshift.worker.timeline import Span, Usage
from rankshift.worker.update import Optimizer

# However slow the file system, the clock's checkpoints cost at most this share of the run.
_MOST_WAITING = 0.02
Vouch = Callable[[int, list[list[Span]]], tuple[tuple[int, ...], Usage]]
"""Runs on rank 0. It puts so many steps' records on disk, and returns `passed_over` and totals."""


class Checkpointer:
    def __init__(
        self, config: Config, world: World, optimizer: Optimizer, failures: Failures
    ) -> None:
        self._config = config
        self._world = world.aside()
        self._optimizer = optimizer
        self._folder = RunFolder(config.output)
        self._oldest = 0
        self._failures = failures
        self._writer: Thread | None = None
        self._saved_at = time.monotonic()
        self._waited_s = 0.0
        self._has_warned = False

    def is_due(self, step: int) -> bool:
        """Whether to save after so many steps.

        All ranks must ask, while none is writing. Rank 0's clock decides.
        """
        if self._is_regular(step):
            return True
        minutes = self._config.checkpoint.every_minutes
        if not minutes:
            return False
        since_s = time.monotonic() - self._saved_at
        is_time = since_s >= max(60 * minutes, self._waited_s / _MOST_WAITING)
        return self._world.broadcast(is_time)

    def _is_regular(self, step: int) -> bool:
        """Whether the number of steps asks for a checkpoint, whatever the clock says."""
        settings = self._config.checkpoint
        if settings.keep_every and step % settings.keep_every == 0:
            return True
        return step % settings.every == 0 or step == self._config.steps

    def begin(self, step: int, spans: list[Span], vouch: Vouch, is_last: bool = False) -> None:
        """Start to write a checkpoint in a thread. Call `wait` before the next update."""
        self._optimizer.updater.write_back()
        is_timed = not (is_last or self._is_regular(step))
        self._writer = Thread(target=self._save, args=[step, spans, vouch, is_timed], daemon=True)
        self._writer.start()

    @property
    def is_writing(self) -> bool:
        return bool(self._writer)

    def wait(self) -> None:
        """Wait until this rank has done its part of the checkpoint that is being written."""
        if self._writer:
            began = time.monotonic()
            self._writer.join()
            self._waited_s = time.monotonic() - began
            self._writer = None

    def close(self) -> None:
        self._world.comm.Free()

    def _save(self, step: int, spans: list[Span], vouch: Vouch, is_timed: bool) -> None:
        """Write this rank's shard. Rank 0 then commits the checkpoint, and prunes older ones."""
        with self._failures.end_the_job():
            path = self._folder.checkpoint(step)
            optimizer = self._optimizer
            began = time.monotonic()
            tensors = {}
            for subgroup in optimizer.owned:
                for kind, tensor in self._tensors(subgroup, step).items():
                    tensors[f"{kind}/{subgroup.index}"] = tensor
            shard = checkpoints.write_shard(path, self._world.rank, tensors)
            parts = self._world.gather((shard, spans))
            if not parts:
                return
            passed_over, usage = vouch(step, [spans for _, spans in parts])
            seconds = time.monotonic() - began
            facts = {
                "step": step,
                "passed_over": passed_over,
                "prompts_per_step": self._config.rollout.prompts_per_step,
                "usage": asdict(usage),
                "applied": optimizer.applied,
                "is_supervised": self._config.is_supervised,
                "subgroup_size": optimizer.subgroups[0].size,
                "parameters": optimizer.store.layout.describe(),
                "save_seconds": seconds,
            }
            checkpoints.commit(path, [shard for shard, _ in parts], facts, is_timed)
            settings = self._config.checkpoint
            self._folder.prune_checkpoints(settings.keep, settings.keep_every)
            self._saved_at = time.monotonic()
            self._check_fits_the_warning(seconds)

    def _check_fits_the_warning(self, seconds: float) -> None:
        """Warn once if two checkpoints do not fit between Slurm's warning and the time limit.

        That warning may come while one checkpoint is being written, and asks for another.
        """
        delay_s = self._config.slurm.warning_delay
        if "SLURM_JOB_ID" in os.environ and 2 * seconds > delay_s and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"a checkpoint takes {seconds:.0f} s, and the warning comes {delay_s} s before the "
                f"time limit. Raise slurm.warning_seconds to {3 * seconds:.0f}."
            )

    def restore(self, model: Model, origin: Origin) -> tuple[Position, Usage]:
        """Start from the newest whole checkpoint, from another run's, or else from the model."""
        optimizer = self._optimizer
        rollout = self._config.rollout
        own = self._world.broadcast(self._folder.checkpoints() if self._world.rank == 0 else None)
        paths = own
        if not own and origin.checkpoint:
            paths = [RunFolder(self._folder.parent).checkpoint(origin.step)]
        position = Position()
        usage = Usage()
        checkpoint = self._read_newest(paths)
        if checkpoint:
            facts = checkpoint.facts
            optimizer.applied = facts.get("applied", checkpoint.step - facts.get("skipped", 0))
            if facts.get("is_supervised", False) != self._config.is_supervised:
                optimizer.forget_gradients()
            is_alike = (
                rollout.is_first_done
                and facts.get("prompts_per_step") == rollout.prompts_per_step
                and (own or not origin.has_new_data)
            )
            passed_over = tuple(facts["passed_over"] if is_alike else ())
            position = Position(checkpoint.step, passed_over, self._oldest)
            if own:
                usage = Usage(**facts["usage"])
        weights = optimizer.store[position.step]
        for subgroup in optimizer.owned:
            if checkpoint:
                weights.flat[subgroup.span] = optimizer.states[subgroup.index].master
            else:
                model.read_pretrained(subgroup.span, weights.flat[subgroup.span])
                state = optimizer.states.get(subgroup.index)
                if state:
                    state.master.copy_(weights.flat[subgroup.span])
        for version in (*self._older_versions(position.step), position.step):
            optimizer.publish(optimizer.store[version])
        self._saved_at = time.monotonic()
        return position, usage

    def _read_newest(self, paths: list[Path]) -> Checkpoint | None:
        """Read the newest of these that is whole on every rank. Returns None if given none."""
        for path in reversed(paths):
            checkpoint = None
            own_damage = None
            try:
                checkpoint = Checkpoint(path)
                self._read(checkpoint)
            except checkpoints.DamagedCheckpointError as error:
                own_damage = str(error)
            damage = next(filter(None, self._world.allgather(own_damage)), None)
            if not damage:
                return checkpoint
            if path == paths[0]:
                raise JobError(
                    f"no checkpoint is whole: {damage} Restore one, or choose another output."
                )
            if self._world.rank == 0:
                log.warning("%s Trying the checkpoint before it.", damage)
        return None

    def _read(self, checkpoint: Checkpoint) -> None:
        checkpoint.check_fits(self._optimizer.store.layout.describe(), "checkpoint")
        self._oldest = checkpoint.oldest_version
        for subgroup in self._optimizer.owned:
            for kind, tensor in self._tensors(subgroup, checkpoint.step).items():
                checkpoint.read(kind, subgroup.span.start, tensor)

    def _older_versions(self, step: int) -> range:
        """Return the versions before `step` that later steps still sample from."""
        return range(max(self._oldest, step - self._config.rollout.version_lag), step)

    def _tensors(self, subgroup: Subgroup, step: int) -> dict[str, torch.Tensor]:
        """Return a subgroup's part of the state by name. They are the live tensors, not copies."""
        state = self._optimizer.states[subgroup.index]
        tensors = {name: getattr(state, name) for name in ("master", *MOMENTS)}
        for version in self._older_versions(step):
            tensors[f"version-{version}"] = self._optimizer.store[version].flat[subgroup.span]
        return tensors
