"""Saves and restores the state of a job, on all ranks at once."""

from dataclasses import asdict
from pathlib import Path

import torch

from rankshift.config import Config
from rankshift.errors import JobError
from rankshift.models.module import Model
from rankshift.offload.subgroups import MOMENTS, Subgroup
from rankshift.printing import log
from rankshift.record.timeline import Usage
from rankshift.runtime.update import Optimizer
from rankshift.runtime.world import World
from rankshift.storage import checkpoints
from rankshift.storage.checkpoints import Checkpoint, Position
from rankshift.storage.run_folder import RunFolder


class Checkpointer:
    def __init__(self, config: Config, world: World, optimizer: Optimizer) -> None:
        self._config, self._world, self._optimizer = config, world, optimizer
        self._folder, self._oldest = RunFolder(config.output), 0

    def is_due(self, step: int) -> bool:
        settings = self._config.checkpoint
        is_kept = settings.keep_every and step % settings.keep_every == 0
        return is_kept or step % settings.every == 0 or step == self._config.steps

    def save(self, step: int, passed_over: tuple[int, ...], usage: Usage | None) -> None:
        """Only rank 0 needs more than the step. Older checkpoints go when this one is whole."""
        path, optimizer = self._folder.checkpoint(step), self._optimizer
        optimizer.updater.write_back()
        tensors = {
            f"{kind}/{subgroup.index}": tensor
            for subgroup in optimizer.owned
            for kind, tensor in self._tensors(subgroup, step).items()
        }
        shards = self._world.gather(checkpoints.write_shard(path, self._world.rank, tensors))
        if usage is not None:
            facts = {
                "step": step,
                "passed_over": passed_over,
                "prompts_per_step": self._config.rollout.prompts_per_step,
                "usage": asdict(usage),
                "applied": optimizer.applied,
                "subgroup_size": optimizer.subgroups[0].size,
                "parameters": optimizer.store.layout.describe(),
            }
            checkpoints.commit(path, shards, facts)
            self._folder.prune_checkpoints(
                self._config.checkpoint.keep, self._config.checkpoint.keep_every
            )

    def restore(self, model: Model) -> tuple[Position, Usage]:
        """Start from the newest whole checkpoint, from another run's, or else from the model."""
        optimizer, rollout = self._optimizer, self._config.rollout
        own = self._world.broadcast(self._folder.checkpoints() if not self._world.rank else None)
        parents = [Path(path) for path in [self._config.checkpoint.start_from] if path]
        position, usage = Position(), Usage()
        if checkpoint := self._read_newest(own or parents):
            facts = checkpoint.facts
            optimizer.applied = facts.get("applied", checkpoint.step - facts.get("skipped", 0))
            is_alike = (
                rollout.is_first_done and facts.get("prompts_per_step") == rollout.prompts_per_step
            )
            passed_over = tuple(facts["passed_over"] if is_alike else ())
            position = Position(checkpoint.step, passed_over, self._oldest)
            usage = Usage(**facts["usage"]) if own else usage
        weights = optimizer.store[position.step]
        for subgroup in optimizer.owned:
            if checkpoint:
                weights.flat[subgroup.span] = optimizer.states[subgroup.index].master
            else:
                model.read_pretrained(subgroup.span, weights.flat[subgroup.span])
                if state := optimizer.states.get(subgroup.index):
                    state.master.copy_(weights.flat[subgroup.span])
        for version in (*self._older_versions(position.step), position.step):
            optimizer.publish(optimizer.store[version])
        return position, usage

    def _read_newest(self, paths: list[Path]) -> Checkpoint | None:
        for path in reversed(paths):
            checkpoint, damage = None, None
            try:
                self._read(checkpoint := Checkpoint(path))
            except checkpoints.DamagedCheckpointError as error:
                damage = str(error)
            if not (damage := next(filter(None, self._world.allgather(damage)), None)):
                return checkpoint
            if path == paths[0]:
                is_own = path.is_relative_to(self._folder.root)
                remedy = f" To start again, move {path.parent} away." * is_own
                raise JobError(f"no checkpoint is whole: {damage}{remedy}")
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
        """The versions before `step` that later steps still sample from."""
        return range(max(self._oldest, step - self._config.rollout.version_lag), step)

    def _tensors(self, subgroup: Subgroup, step: int) -> dict[str, torch.Tensor]:
        """A subgroup's part of the state, where it lives."""
        state, store = self._optimizer.states[subgroup.index], self._optimizer.store
        older = {f"version-{v}": store[v].flat[subgroup.span] for v in self._older_versions(step)}
        return {name: getattr(state, name) for name in ("master", *MOMENTS)} | older
