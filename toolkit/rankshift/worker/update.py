"""The update: reduce gradients to their owners, clip, apply AdamW, and publish the new version.

All ranks enter it, whatever their roles, because all own subgroups.
"""

import math
import time

import torch

from rankshift.comm.tensor_group import TensorGroup
from rankshift.comm.weight_store import WeightStore
from rankshift.comm.world import World
from rankshift.config import Config
from rankshift.config.job import SUBGROUP_ALIGNMENT
from rankshift.device import Device
from rankshift.models.weights import Weights
from rankshift.offload.adamw import Settings
from rankshift.offload.performance import Traffic
from rankshift.offload.pipeline import Task
from rankshift.offload.subgroups import MOMENTS, Subgroup, SubgroupState
from rankshift.offload.updater import Updater
from rankshift.schedule.messages import Update
from rankshift.train.trainer import Trainer
from rankshift.worker.exchange import Exchange


def _squared_norm(gradient: torch.Tensor) -> torch.Tensor:
    # A long fp32 sum loses digits, and an fp64 pass over everything is slow.
    blocks = torch.linalg.vector_norm(gradient.view(-1, SUBGROUP_ALIGNMENT), dim=1)
    return blocks.double().square().sum()


class Optimizer:
    """This rank's part of AdamW: the state of the subgroups that it owns, and their update."""

    def __init__(
        self,
        config: Config,
        world: World,
        device: Device,
        tensors: TensorGroup,
        store: WeightStore,
        subgroups: list[Subgroup],
        updater: Updater,
        shards: int,
    ) -> None:
        self._config = config.train
        self._world = world
        self._device = device
        self._tensors = tensors
        self.store = store
        self.subgroups = subgroups
        self.updater = updater
        self._exchange = Exchange(config, world, tensors, store.layout, subgroups, shards)
        self.costs: dict[str, float] = {}
        """What the last update cost, for the trace."""
        self.applied = 0
        """The number of updates so far. AdamW does not count one whose gradient was not finite."""
        self.owned = [subgroup for subgroup in subgroups if subgroup.owner == world.rank]
        self.states: dict[int, SubgroupState] = {}
        self._host_gradients: dict[int, torch.Tensor] = {}
        self._allocate([] if config.eval.only else self.owned)

    def _allocate(self, subgroups: list[Subgroup]) -> None:
        """Give each subgroup its master and two moments, in one arena."""
        # Beside a GPU, the arena also has a place for each gradient that leaves it.
        tensors_each = 4 if self.updater.accelerator else 3
        sizes = []
        for subgroup in subgroups:
            sizes += [subgroup.size] * tensors_each
        blocks = iter(self.updater.memory.arena(sizes))
        for subgroup in subgroups:
            index = subgroup.index
            self.states[index] = SubgroupState(index, next(blocks), next(blocks), next(blocks))
            if self.updater.accelerator:
                self._host_gradients[index] = next(blocks)

    def forget_gradients(self) -> None:
        """Start AdamW anew. The moments of one kind of training would mislead the other."""
        self.applied = 0
        for state in self.states.values():
            for name in MOMENTS:
                getattr(state, name).zero_()

    def update(self, command: Update, rate: float, trainer: Trainer, trains: bool) -> float:
        """Publish the command's version or interim weights, and return the unclipped gradient norm.

        If that is not finite, the new weights are a copy of those before.
        A rank that `trains` may keep residents, and gets its new weights as they become ready.
        """
        if command.version is None:
            weights = self.store.interim(command.number)
        else:
            weights = self.store[command.version]
        model = trainer.model_with_device_copy if trains else None
        device_copy = model.device_weights if model else None
        traffic = Traffic(
            gradients="in place" if trains else "host",
            host_weight_bytes=weights.flat.itemsize,
            device_weight_bytes=0 if device_copy is None else weights.flat.itemsize,
        )
        self.updater.place(list(self.states.values()), traffic, may_stay=trains)
        began = time.perf_counter()
        earlier_bytes = self._tensors.moved_bytes
        self.costs = {}
        gradients, norm = self._reduce(trainer, command, trains)
        if not math.isfinite(norm):
            self._skip(weights)
            return norm
        self.applied += 1
        tasks = self._tasks(gradients, self._settings(rate, norm), weights, device_copy)
        reduced = time.perf_counter()
        self.updater.run(tasks)
        adamw_s = time.perf_counter() - reduced
        self.publish(weights)
        self.costs = {
            "gpu_share": self.updater.gpu_share,
            "resident_share": self.updater.resident_share,
            "adamw_seconds": adamw_s,
            "moving_seconds": time.perf_counter() - began - adamw_s,
            "moved_bytes": self._tensors.moved_bytes - earlier_bytes,
        }
        if model:
            others = [s.span for s in self.subgroups if s.owner != self._world.rank]
            model.prefetch(weights, others)
        return norm

    def _settings(self, rate: float, norm: float) -> Settings:
        """Return AdamW's settings for this update, with the factor that clips the gradient."""
        config = self._config
        shrink = 1.0
        if config.max_grad_norm:
            shrink = max(1.0, (norm + 1e-6) / config.max_grad_norm)
        betas = (config.betas[0], config.betas[1])
        return Settings(self.applied, rate, config.weight_decay, betas, config.eps, shrink)

    def _tasks(
        self,
        gradients: list[torch.Tensor],
        settings: Settings,
        weights: Weights,
        device_copy: torch.Tensor | None,
    ) -> list[Task]:
        tasks = []
        for subgroup, gradient in zip(self.owned, gradients, strict=True):
            # Without a GPU there is no place of this kind, and nothing lies on a device.
            on_host = self._host_gradients.get(subgroup.index)
            task = Task(
                self.states[subgroup.index],
                settings,
                gradient,
                gradient_on_device=on_host is not None and gradient is not on_host,
                host_weights=weights.flat[subgroup.span],
                device_weights=None if device_copy is None else device_copy[subgroup.span],
            )
            tasks.append(task)
        return tasks

    def _skip(self, weights: Weights) -> None:
        """Publish the masters unchanged, since the gradient was not finite."""
        self.updater.write_back()
        for subgroup in self.owned:
            weights.flat[subgroup.span] = self.states[subgroup.index].master
        self.publish(weights)

    def publish(self, version: Weights) -> None:
        """Complete a version on every node, once each owner has written its part on its own."""
        self._exchange.spread(version.flat)
        self._tensors.barrier()

    def _reduce(
        self, trainer: Trainer, command: Update, trains: bool
    ) -> tuple[list[torch.Tensor], float]:
        """Return the owned subgroups' gradients, each where it is used, and the norm of all."""
        pipeline = self.updater.pipeline
        squares = torch.zeros(len(self.subgroups), dtype=torch.float64, device=self._device.torch)
        gradients = []
        divisor = command.divisor * trainer.gradient_scale
        for subgroup, total in self._exchange.gradients(trainer, command.trainers):
            gradient = total.to(self._device.torch).float().div_(divisor)
            squares[subgroup.index] = _squared_norm(gradient)
            # A trainer's activations have just left. A rollout engine has not made such room.
            if pipeline and not (trains and self.states[subgroup.index].on_gpu):
                pipeline.send_to_host(self._host_gradients[subgroup.index], gradient)
                gradient = self._host_gradients[subgroup.index]
            gradients.append(gradient)
        if trainer.is_non_finite:
            squares[0] = math.nan
        # Each term comes from one owner, so the total is the same for any number of ranks.
        return gradients, math.sqrt(math.fsum(self._tensors.sum(squares.tolist())))
