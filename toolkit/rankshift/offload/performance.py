"""The performance model: how long an update takes, by the share of it that the GPU does.

docs/large-models.md has the equation.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Literal, NamedTuple

import torch

from rankshift.offload import adamw
from rankshift.offload.accelerator import Accelerator, Stream
from rankshift.offload.memory import HostMemory
from rankshift.offload.pipeline import LaneTimes

_IN_A_ROW = 6


class Rates(NamedTuple):
    """The speed of each part of an update, in fp32 values a second."""

    link: float
    """The link's speed in each direction, with both in use."""
    cpu_update: float
    cpu_downcast: float
    gpu_update: float


class Traffic(NamedTuple):
    """What has to cross the link beside the state."""

    gradients: Literal["device", "host", "in place"]
    """Where they lie. "in place" is wherever their subgroup is updated."""
    host_weight_bytes: int = 0
    device_weight_bytes: int = 0


@dataclass
class PerformanceModel:
    """Predicts an update's time. Shares are of the parameters, times in seconds for each."""

    rates: Rates
    cpu_factor: float = 1.0
    link_factor: float = 1.0
    """How much longer each lane has turned out to take than the rates say."""

    def lanes(self, traffic: Traffic, share: float, resident: float = 0.0) -> tuple[float, float]:
        """Return the CPU's time and the GPU's, where `share` includes the `resident` share."""
        rates = self.rates
        cpu_share = 1 - share
        # The fp32 values that cross the link each way, for each parameter.
        state = 3 * max(0.0, share - resident)
        up = state
        if traffic.gradients == "host":
            up += share
        up += cpu_share * traffic.device_weight_bytes / 4
        down = state + share * traffic.host_weight_bytes / 4
        if traffic.gradients == "device":
            down += cpu_share
        cpu_s = 1 / rates.cpu_update
        if traffic.host_weight_bytes or traffic.device_weight_bytes:
            cpu_s += 1 / rates.cpu_downcast
        gpu_s = max(up, down) / rates.link + share / rates.gpu_update
        return self.cpu_factor * cpu_share * cpu_s, self.link_factor * gpu_s

    def best_share(self, traffic: Traffic, resident: float = 0.0) -> float:
        shares = (step / 200 for step in range(201))
        return min(shares, key=lambda share: max(self.lanes(traffic, share, resident)))

    def correct(self, traffic: Traffic, share: float, resident: float, seen: LaneTimes) -> None:
        """Move each factor towards what an update showed."""
        cpu_s, link_s = self.lanes(traffic, share, resident)
        self.cpu_factor = _corrected(self.cpu_factor, seen.cpu_busy_s / cpu_s if cpu_s else None)
        is_seen = link_s and (share > resident or seen.link_s > seen.cpu_busy_s)
        self.link_factor = _corrected(self.link_factor, seen.link_s / link_s if is_seen else None)


def _corrected(factor: float, seen_over_expected: float | None) -> float:
    # An idle lane looks ever faster until it is tried, so no bad measurement shuts it out for good.
    if seen_over_expected is None:
        return max(0.8 * factor, 1 / 16)
    return factor * min(max(seen_over_expected, 0.25), 4.0) ** 0.5


def measure(accelerator: Accelerator, size: int, together: Callable[[], object]) -> Rates:
    """Time each part on a throwaway subgroup. `together` lines up the ranks that share a node."""
    memory = HostMemory(accelerator)
    *host, gradient = memory.arena([size] * 4)
    *device, device_gradient = accelerator.empty(4 * size).chunk(4)
    up = accelerator.stream()
    down = accelerator.stream()
    settings = adamw.Settings(1, 0.0, 0.0)

    def rate(work: Callable[[], object], *streams: Stream) -> float:
        seconds = []
        together()
        for _ in range(3):
            began = time.perf_counter()
            # Several in a row, as in an update, so that the wait at the end counts for little.
            for _ in range(_IN_A_ROW):
                work()
            for stream in streams:
                stream.record().synchronize()
            seconds.append(time.perf_counter() - began)
        return _IN_A_ROW * size / median(seconds)

    def both_ways() -> None:
        up.upload(device[0], host[0])
        down.download(host[1], device[1])

    for tensor in (*device, device_gradient):
        up.upload(tensor, gradient)
    up.record().synchronize()
    rates = Rates(
        link=rate(both_ways, up, down),
        cpu_update=rate(lambda: adamw.update([host], [gradient], settings)),
        cpu_downcast=rate(lambda: gradient.view(torch.bfloat16)[:size].copy_(host[0])),
        gpu_update=rate(lambda: up.update(device, device_gradient, settings), up),
    )
    memory.close()
    return rates
