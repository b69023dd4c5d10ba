"""Saves and restores the state of a job, on all ranks at once."""

from dataclasses import asdict
from typing import Any

import torch

from rankshift.config import Config
from rankshift.errors import JobError
from rankshift.models.module import Model
from rankshift.offload.subgroups import MOMENTS
from rankshift.printing import log
from rankshift.record.timeline import Usage
from rankshift.runtime.update import Optimizer
from rankshift.runtime.world import World
from rankshift.storage import checkpoints
from rankshift.storage.checkpoints import Position
from rankshift.storage.run_folder import RunFolder, step_of


class Checkpointer:
    def __init__(self, config: Config, world: World, optimizer: Optimizer) -> None:
        self._config, self._world, self._optimizer = config, world, optimizer
        self._folder = RunFolder(config.output)

    def is_due(self, updates: int) -> bool:
        return updates % self._config.checkpoint.every == 0 or updates == self._config.steps

    def save(self, position: Position, usage: Usage | None) -> None:
        """Only rank 0 needs more than the step. Older checkpoints go when this one is whole."""
        updates = position.step
        path = self._folder.checkpoint(updates)
        self._optimizer.updater.write_back()
        shard = checkpoints.write_shard(path, self._world.rank, self._tensors(updates))
        shards = self._world.gather(shard)
        if usage is not None:
            facts = {
                **position._asdict(),
                "usage": asdict(usage),
                "skipped": self._optimizer.skipped,
                "subgroup_size": self._optimizer.subgroups[0].size,
                "parameters": self._optimizer.store.layout.describe(),
            }
            checkpoints.commit(path, shards, facts)
            self._folder.prune_checkpoints(self._config.checkpoint.keep)

    def restore(self, model: Model) -> tuple[Position, Usage]:
        """Start from the newest whole checkpoint, or else from the model."""
        owned, states, store = self._optimizer.owned, self._optimizer.states, self._optimizer.store
        if facts := self._read_newest():
            step, usage = facts["step"], Usage(**facts["usage"])
            self._optimizer.skipped = facts.get("skipped", 0)
        else:
            step, usage = 0, Usage()
            for subgroup in owned:
                model.read_pretrained(subgroup.span, states[subgroup.index].master)
        for subgroup in owned:
            store[step].flat[subgroup.span] = states[subgroup.index].master
        for version in (*self._older_versions(step), step):
            self._optimizer.publish(version)
        return Position(step, tuple((facts or {}).get("passed_over", ()))), usage

    def _read_newest(self) -> dict[str, Any] | None:
        paths = self._world.broadcast(self._folder.checkpoints() if not self._world.rank else None)
        for path in reversed(paths):
            facts, damage = None, None
            try:
                facts = checkpoints.read_into(path, self._tensors(step_of(path)))
            except checkpoints.DamagedCheckpointError as error:
                damage = str(error)
            if not (damage := next(filter(None, self._world.allgather(damage)), None)):
                return facts
            if path == paths[0]:
                raise JobError(
                    f"no checkpoint is whole: {damage} To start again from step 0, "
                    f"move {path.parent} away."
                )
            if self._world.rank == 0:
                log.warning("%s Trying the checkpoint before it.", damage)
        return None

    def _older_versions(self, step: int) -> range:
        """The versions before `step` that later steps still sample from."""
        return range(max(0, step - self._config.rollout.version_lag), step)

    def _tensors(self, step: int) -> dict[str, torch.Tensor]:
        """This rank's part of the state, where it lives."""
        states, store = self._optimizer.states, self._optimizer.store
        tensors = {}
        for subgroup in self._optimizer.owned:
            for name in ("master", *MOMENTS):
                tensors[f"{name}/{subgroup.index}"] = getattr(states[subgroup.index], name)
            for version in self._older_versions(step):
                tensors[f"version-{version}/{subgroup.index}"] = store[version].flat[subgroup.span]
        return tensors
