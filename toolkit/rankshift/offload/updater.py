"""Decides where each subgroup is updated and which ones stay on the GPU, and runs the update."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from rankshift.offload import performance
from rankshift.offload.accelerator import Accelerator
from rankshift.offload.memory import HostMemory
from rankshift.offload.performance import PerformanceModel, Traffic
from rankshift.offload.pipeline import (
    DEVICE_STAGING_SUBGROUPS,
    HostPipeline,
    LaneTimes,
    Pipeline,
    Task,
)
from rankshift.offload.subgroups import SubgroupState

Fraction = float | Literal["auto"]
Residents = int | Literal["auto"]

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_STATE_BYTES = 12


def _turn(state: SubgroupState) -> float:
    """Return the subgroup's place, from 0 to 1, in the order in which they go to the GPU.

    Any first part of that order is spread evenly over the subgroups.
    """
    return state.index * _GOLDEN_RATIO % 1


def _leading(states: Sequence[SubgroupState], elements: float) -> list[SubgroupState]:
    """Take as many of the first states as come closest to that many elements."""
    taken = []
    for state in states:
        if elements < state.size / 2:
            break
        taken.append(state)
        elements -= state.size
    return taken


class Updater:
    """Call `place` and then `run`, once for each update. Without a GPU, all runs on the CPU."""

    def __init__(
        self,
        accelerator: Accelerator | None,
        size: int,
        gpu_fraction: Fraction = "auto",
        residents: Residents = "auto",
        same_bits: bool = False,
        together: Callable[[], object] = lambda: None,
        most_resident_bytes: float = math.inf,
    ) -> None:
        """With `same_bits`, a subgroup's place follows from its index and the fraction alone.

        `most_resident_bytes` holds "auto" residents to what the largest step would leave free.
        """
        if gpu_fraction != "auto" and (isinstance(gpu_fraction, str) or not 0 <= gpu_fraction <= 1):
            raise ValueError(f"gpu_fraction is {gpu_fraction!r}. Give 'auto', or from 0 to 1.")
        if residents != "auto" and (not isinstance(residents, int) or residents < 0):
            raise ValueError(f"residents is {residents!r}. Give 'auto', or a count from 0.")
        if size < 1 or size % 1024:
            raise ValueError(f"subgroup_size is {size}. Give a multiple of 1024.")
        self.accelerator = accelerator
        self.size = size
        self.memory = HostMemory(accelerator)
        self._fraction = gpu_fraction
        self._most_residents = residents
        self._same_bits = same_bits
        self._most_resident_bytes = most_resident_bytes
        self._on_host = HostPipeline(self.memory, size)
        self.pipeline = Pipeline(accelerator, self.memory, size) if accelerator else None
        self.model: PerformanceModel | None = None
        if accelerator and gpu_fraction == "auto":
            self.model = PerformanceModel(performance.measure(accelerator, size, together))
        self.residents: list[SubgroupState] = []
        self.gpu_share = 0.0
        self.resident_share = 0.0
        self._traffic = Traffic("in place")
        self._unallocated_bytes = 4 * size * DEVICE_STAGING_SUBGROUPS

    def reserve(self) -> None:
        """Take the GPU's staging buffers now, and not when the first update needs them."""
        if self.pipeline and self._fraction:
            self.pipeline.reserve()
            self._unallocated_bytes = 0

    def place(
        self, states: Sequence[SubgroupState], traffic: Traffic, may_stay: bool = True
    ) -> None:
        """Set each state's `on_gpu`, and swap residents in and out."""
        if not self.pipeline:
            return
        total = sum(state.size for state in states)
        if not total:
            return
        order = sorted(states, key=_turn)
        staying = self._that_fit(order) if may_stay else []
        fraction = self._fraction
        if fraction == "auto":
            assert self.model
            fraction = self.model.best_share(traffic, sum(s.size for s in staying) / total)
        if self._same_bits:
            on_gpu = [state for state in order if _turn(state) < fraction]
        else:
            on_gpu = _leading(order, fraction * total)
        for number, state in enumerate(order):
            state.on_gpu = number < len(on_gpu)
        self._keep_only(staying[: len(on_gpu)])
        self._traffic = traffic
        self.gpu_share = sum(state.size for state in on_gpu) / total
        self.resident_share = sum(state.size for state in self.residents) / total

    def run(self, tasks: Sequence[Task]) -> None:
        if not self.pipeline:
            self._on_host.run(tasks)
            return
        times = self.pipeline.run(tasks)
        if self.gpu_share:
            self._unallocated_bytes = 0
        total = sum(task.state.size for task in tasks)
        if self.model and total:
            seen = LaneTimes(times.cpu_busy_s / total, times.link_s / total)
            self.model.correct(self._traffic, self.gpu_share, self.resident_share, seen)

    def write_back(self) -> None:
        """Bring the host's state up to date. The residents stay."""
        if self.pipeline and self.residents:
            self.pipeline.write_back(self.residents)

    def swap_out(self) -> None:
        self._keep_only([])

    def relieve(self) -> None:
        """Swap out as many residents as memory that has become tight calls for."""
        if self.residents:
            self._keep_only(self._that_fit(self.residents))

    def _that_fit(self, order: Sequence[SubgroupState]) -> list[SubgroupState]:
        """Take as many of the first states as may stay in GPU memory."""
        assert self.accelerator
        if self._most_residents != "auto":
            return list(order[: self._most_residents])
        room: float = self.accelerator.spare_bytes() - self._unallocated_bytes
        room += _STATE_BYTES * sum(state.size for state in self.residents)
        room = min(room, self._most_resident_bytes)
        fitting = []
        for state in order:
            room -= _STATE_BYTES * state.size
            if room < 0:
                break
            fitting.append(state)
        return fitting

    def _keep_only(self, staying: list[SubgroupState]) -> None:
        if not self.pipeline or not self.accelerator:
            return
        leaving = list(set(self.residents) - set(staying))
        if leaving:
            self.pipeline.write_back(leaving)
            for state in leaving:
                state.resident = None
            self.accelerator.release()
        for state in staying:
            if state.resident is None:
                self.pipeline.swap_in(state)
        self.residents = staying
