"""The interleaved update: a CPU lane and a GPU lane that run at once.

    GPU lane   upload the state -> update -> write the state back        a stream for each
    CPU lane   widen and download the gradient -> update -> upload the weights

Each lane turns a ring of three staging buffers: one fills, one is worked on, one drains. The tests
take out each wait in this file in turn, and expect wrong weights.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from rankshift.offload import adamw
from rankshift.offload.accelerator import Accelerator, Event
from rankshift.offload.memory import HostMemory
from rankshift.offload.subgroups import SubgroupState

RING = 3
# On the GPU: a master, two moments and a gradient in each buffer, and one more gradient to widen.
DEVICE_STAGING_SUBGROUPS = 4 * RING + 1


@dataclass(slots=True)
class Task:
    """One subgroup's update. Its tensors are flat, and of any floating dtype."""

    state: SubgroupState
    settings: adamw.Settings
    gradient: torch.Tensor
    gradient_on_device: bool = False
    host_weights: torch.Tensor | None = None
    device_weights: torch.Tensor | None = None
    """The new weights go to either, to both with one dtype, or nowhere but to the master."""


class LaneTimes(NamedTuple):
    cpu_busy_s: float
    link_s: float


class HostPipeline:
    """Runs the whole update on the CPU, where there is no GPU."""

    def __init__(self, memory: HostMemory, size: int) -> None:
        self._memory = memory
        self._size = size

    @cached_property
    def _scratch(self) -> torch.Tensor:
        return self._memory.arena([self._size])[0]

    def run(self, tasks: Sequence[Task]) -> None:
        in_place: defaultdict[adamw.Settings, list[Task]] = defaultdict(list)
        for task in tasks:
            if task.gradient.dtype != torch.float32:
                _update_on_cpu(task, self._scratch[: task.state.size].copy_(task.gradient))
            elif task.host_weights is not None:
                _update_on_cpu(task, task.gradient)
            else:
                in_place[task.settings].append(task)
        for settings, batch in in_place.items():
            adamw.update([t.state.host for t in batch], [t.gradient for t in batch], settings)


def _update_on_cpu(task: Task, gradient: torch.Tensor) -> None:
    adamw.update([task.state.host], [gradient], task.settings)
    if task.host_weights is not None:
        task.host_weights.copy_(task.state.master)


def _reuse(spent: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """View a gradient's buffer, once the update is done with it, as room for the new weights."""
    return spent.view(like.dtype)[: len(like)]


class Pipeline:
    def __init__(self, accelerator: Accelerator, memory: HostMemory, size: int) -> None:
        self._accelerator = accelerator
        self._memory = memory
        self._size = size
        self._state_up = accelerator.stream()
        self._compute = accelerator.stream()
        self._state_down = accelerator.stream()
        self._gradients_down = accelerator.stream()
        self._weights_up = accelerator.stream()

    @cached_property
    def _device_ring(self) -> list[Sequence[torch.Tensor]]:
        return [self._accelerator.empty(4 * self._size).chunk(4) for _ in range(RING)]

    @cached_property
    def _host_ring(self) -> list[torch.Tensor]:
        return self._memory.arena([self._size] * RING)

    @cached_property
    def _widened(self) -> torch.Tensor:
        return self._accelerator.empty(self._size)

    def reserve(self) -> None:
        _ = self._device_ring

    def run(self, tasks: Sequence[Task]) -> LaneTimes:
        """Run both lanes, and return when every state and every weight is in its place."""
        self._accelerator.current().record().synchronize()
        # Queuing blocks when the device's queue is full, so the GPU lane has a thread of its own.
        with ThreadPoolExecutor(1) as thread:
            gpu_s = thread.submit(self._gpu_lane, [task for task in tasks if task.state.on_gpu])
            began = time.perf_counter()
            busy_s = self._cpu_lane([task for task in tasks if not task.state.on_gpu])
            cpu_s = time.perf_counter() - began
            # A CPU lane that had to wait shows how long the link was busy.
            link_s = cpu_s if cpu_s > 1.15 * busy_s else 0
            return LaneTimes(busy_s, max(gpu_s.result(), link_s))

    def send_to_host(self, host: torch.Tensor, gradient: torch.Tensor) -> None:
        """Start a gradient on its way before `run`. The caller may free or reuse it at once."""
        current = self._accelerator.current()
        self._gradients_down.wait(current.record())
        self._gradients_down.download(host, gradient)
        current.wait(self._gradients_down.record())

    def swap_in(self, state: SubgroupState) -> None:
        state.resident = self._accelerator.empty(3 * state.size).chunk(3)
        for device, host in zip(state.resident, state.host, strict=True):
            self._accelerator.current().upload(device, host)

    def write_back(self, states: Sequence[SubgroupState]) -> None:
        """Bring the host's tensors of these residents up to date."""
        current = self._accelerator.current()
        for state in states:
            for host, device in zip(state.host, state.resident or (), strict=True):
                current.download(host, device)
        current.record().synchronize()

    def _gpu_lane(self, tasks: list[Task]) -> float:
        self._accelerator.adopt_thread()
        began = time.perf_counter()
        up = self._state_up
        compute = self._compute
        down = self._state_down
        drained: list[Event] = []
        # Residents come last, so that the link is at work from the start.
        for number, task in enumerate(sorted(tasks, key=lambda t: t.state.resident is not None)):
            state = task.state
            *staged, gradient = (part[: state.size] for part in self._device_ring[number % RING])
            travelling = [] if state.resident else list(zip(staged, state.host, strict=True))
            on_device = state.resident or staged

            if number >= RING:
                up.wait(drained[number - RING])
            for device, host in travelling:
                up.upload(device, host)
            if not task.gradient_on_device:
                up.upload(gradient, task.gradient)

            compute.wait(up.record())
            if task.gradient_on_device:
                compute.convert(gradient, task.gradient)
            compute.update(on_device, gradient, task.settings)
            weights = task.device_weights
            if weights is None and task.host_weights is not None:
                weights = _reuse(gradient, task.host_weights)
            if weights is not None:
                compute.convert(weights, on_device[0])

            down.wait(compute.record())
            for device, host in travelling:
                down.download(host, device)
            if weights is not None and task.host_weights is not None:
                down.download(task.host_weights, weights)
            drained.append(down.record())
        down.record().synchronize()
        return time.perf_counter() - began

    def _cpu_lane(self, tasks: list[Task]) -> float:
        down = self._gradients_down
        up = self._weights_up
        filled: list[Event] = []
        drained: list[Event] = []

        def prefetch(number: int) -> None:
            task = tasks[number]
            if number >= RING:
                down.wait(drained[number - RING])
            if task.gradient_on_device:
                widened = self._widened[: task.state.size]
                down.convert(widened, task.gradient)
                down.download(self._host_ring[number % RING][: task.state.size], widened)
            filled.append(down.record())

        busy_s = 0.0
        for number, task in enumerate(tasks):
            for ahead in range(len(filled), min(number + 2, len(tasks))):
                prefetch(ahead)
            filled[number].synchronize()

            began = time.perf_counter()
            staged = self._host_ring[number % RING][: task.state.size]
            if task.gradient_on_device:
                _update_on_cpu(task, staged)
            elif task.gradient.dtype == torch.float32:
                _update_on_cpu(task, task.gradient)
            else:
                _update_on_cpu(task, staged.copy_(task.gradient))
            if task.device_weights is not None:
                weights = task.host_weights
                if weights is None:
                    weights = _reuse(staged, task.device_weights).copy_(task.state.master)
                up.upload(task.device_weights, weights)
            drained.append(up.record())
            busy_s += time.perf_counter() - began
        up.record().synchronize()
        return busy_s
