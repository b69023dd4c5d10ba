"""The update: reduce gradients to their owners, clip, apply AdamW, and publish the new version.

All ranks enter it, whatever their roles, because all own subgroups.
"""

import math

import torch

from rankshift.config import TrainConfig
from rankshift.device import Device
from rankshift.errors import JobError
from rankshift.offload.subgroups import Arena, Subgroup
from rankshift.runtime.tensor_group import TensorGroup
from rankshift.runtime.weight_store import WeightStore
from rankshift.runtime.world import World
from rankshift.train.trainer import Trainer


class Optimizer:
    def __init__(
        self,
        config: TrainConfig,
        world: World,
        device: Device,
        tensors: TensorGroup,
        store: WeightStore,
        subgroups: list[Subgroup],
    ) -> None:
        self._config, self._world, self._device, self._tensors = config, world, device, tensors
        self.store, self.subgroups = store, subgroups
        self.arena = Arena(subgroups, world.rank)

    def update(self, step: int, trainer: Trainer, completion_tokens: int) -> float:
        """Make version `step + 1`, and return the gradient's norm before clipping."""
        norm = self._reduce(trainer, completion_tokens * trainer.gradient_scale)
        if not math.isfinite(norm):
            raise JobError(
                f"the gradient of step {step} is not finite, and was not applied. "
                "Lower train.learning_rate."
            )
        config = self._config
        shrink = max(1.0, (norm + 1e-6) / config.max_grad_norm) if config.max_grad_norm else 1.0
        weights = self.store[step + 1].flat
        for subgroup in self.arena.subgroups:
            state = self.arena[subgroup]
            state.update(step, config.learning_rate, config.weight_decay, shrink)
            weights[subgroup.span] = state.master
        self.publish(step + 1)
        return norm

    def publish(self, version: int) -> None:
        """Complete a version on every node, once each owner has written its part on its own."""
        world, weights = self._world, self.store[version].flat

        def buffer(subgroup: Subgroup) -> torch.Tensor:
            if subgroup.owner == world.rank:
                return weights[subgroup.span].to(self._device.torch)
            return torch.empty(subgroup.size, dtype=weights.dtype, device=self._device.torch)

        if world.nodes > 1:
            for subgroup, values in self._tensors.broadcast_from_owners(self.subgroups, buffer):
                is_remote = world.places[subgroup.owner].node != world.places[world.rank].node
                if is_remote and subgroup.index % world.node.size == world.node.rank:
                    weights[subgroup.span].copy_(values)
        self._tensors.barrier()

    def _reduce(self, trainer: Trainer, divisor: float) -> float:
        squares = [0.0] * len(self.subgroups)
        sums = self._tensors.reduce_to_owners(self.subgroups, lambda s: trainer.gradient(s.span))
        for subgroup, total in sums:
            if subgroup.owner == self._world.rank:
                state = self.arena[subgroup]
                state.gradient.copy_(total).div_(divisor)
                squares[subgroup.index] = state.squared_norm()
        # Each term comes from one owner, so the total is the same for any number of ranks.
        return math.sqrt(math.fsum(self._tensors.sum(squares)))
