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
from rankshift.offload.subgroups import Subgroup, SubgroupState
from rankshift.offload.updater import Updater
from rankshift.schedule.messages import Update
from rankshift.train.trainer import Trainer
from rankshift.worker.exchange import Exchange


def _squared_norm(gradient: torch.Tensor) -> torch.Tensor:
    # A long fp32 sum loses digits, and an fp64 pass over everything is slow.
    blocks = torch.linalg.vector_norm(gradient.view(-1, SUBGROUP_ALIGNMENT), dim=1)
    return blocks.double().square().sum()


class Optimizer:
    def __init__(
        self,
        config: Config,
        world: World,
        device: Device,
        tensors: TensorGroup,
        store: WeightStore,
        subgroups: list[Subgroup],
        updater: Updater,
    ) -> None:
        self._config, self._world, self._device, self._tensors = (
            config.train,
            world,
            device,
            tensors,
        )
        self.store, self.subgroups, self.updater = store, subgroups, updater
        self._exchange = Exchange(config, world, tensors, store.layout, subgroups)
        self.costs: dict[str, float] = {}
        """Of the last update, for the trace."""
        self.applied = 0
        """Updates so far. AdamW does not count one whose gradient was not finite."""
        self.owned = [subgroup for subgroup in subgroups if subgroup.owner == world.rank]
        # Beside a GPU, the arena also has a place for each gradient that leaves it.
        planes = 4 if updater.accelerator else 3
        with_state = [] if config.eval.only else self.owned
        blocks = iter(updater.memory.arena([s.size for s in with_state for _ in range(planes)]))
        self.states: dict[int, SubgroupState] = {}
        self._host_gradients: dict[int, torch.Tensor] = {}
        for index in (subgroup.index for subgroup in with_state):
            self.states[index] = SubgroupState(index, next(blocks), next(blocks), next(blocks))
            if updater.accelerator:
                self._host_gradients[index] = next(blocks)

    def update(self, command: Update, rate: float, trainer: Trainer, trains: bool) -> float:
        """Publish the command's version or interim, and return the gradient's norm before clipping.

        If that is not finite, the new weights are a copy of those before.
        A rank that `trains` may keep residents, and gets its new weights as they become ready.
        """
        config, store, version = self._config, self.store, command.version
        weights = store.interim(command.number) if version is None else store[version]
        model = trainer.mirror if trains else None
        mirror = model.device_weights if model else None
        width = weights.flat.itemsize
        traffic = Traffic("in place" if trains else "host", width, 0 if mirror is None else width)
        self.updater.place(list(self.states.values()), traffic, may_stay=trains)
        began, earlier_bytes, self.costs = time.perf_counter(), self._tensors.moved_bytes, {}
        gradients, norm = self._reduce(trainer, command, trains)
        if not math.isfinite(norm):
            self._skip(weights)
            return norm
        shrink = max(1.0, (norm + 1e-6) / config.max_grad_norm) if config.max_grad_norm else 1.0
        self.applied, betas = self.applied + 1, (config.betas[0], config.betas[1])
        settings = Settings(self.applied, rate, config.weight_decay, betas, config.eps, shrink)
        tasks = []
        for subgroup, gradient in zip(self.owned, gradients, strict=True):
            on_device = gradient is not self._host_gradients.get(subgroup.index, gradient)
            places = weights.flat[subgroup.span], None if mirror is None else mirror[subgroup.span]
            tasks.append(Task(self.states[subgroup.index], settings, gradient, on_device, *places))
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

    def _skip(self, weights: Weights) -> None:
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
        """The owned subgroups' gradients, each where it will be used, and the norm of all."""
        pipeline = self.updater.pipeline
        squares = torch.zeros(len(self.subgroups), dtype=torch.float64, device=self._device.torch)
        gradients, divisor = [], command.divisor * trainer.gradient_scale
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
