"""The performance model against the real schedule, on the tests' emulated GPU.

The rates are real machines' divided by 800, so that two cores can keep up with them.
"""

import sys
import time
from pathlib import Path
from statistics import median
from unittest import mock

import torch

from rankshift.offload import InterleavedAdamW, adamw
from rankshift.offload.performance import Traffic

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from emulator import Emulator, Engine, behind

SIZE, SUBGROUPS, SLOWDOWN = 2**15, 64, 800
# The link, the CPU's update and the GPU's, in fp32 values a second, and subgroups that may stay.
MACHINES = {
    "slow link": (3e9, 2e9, 35e9, 0),
    "fast link": (12e9, 1e9, 100e9, 0),
    "many cores": (3e9, 6e9, 100e9, 0),
    "a quarter resident": (3e9, 2e9, 35e9, 16),
}


def timed(rates: tuple[float, ...], fraction: float | str) -> tuple[float, InterleavedAdamW]:
    link, cpu, gpu = (rate / SLOWDOWN for rate in rates[:3])
    cores, update = Engine(cpu), adamw.update

    def slow_update(states: list, gradients: list, settings: adamw.Settings) -> None:
        with cores.busy(sum(map(len, gradients))):
            update(states, gradients, settings)

    weight = torch.nn.Parameter(torch.ones(SIZE * SUBGROUPS, dtype=torch.bfloat16))
    weight.grad, seconds = torch.ones_like(weight), []
    with (
        behind("offload.optimizer", Emulator(link, gpu)),
        mock.patch.object(adamw, "update", slow_update),
    ):
        optimizer = InterleavedAdamW(
            [weight], gpu_fraction=fraction, residents=rates[3], subgroup_size=SIZE
        )
        for _ in range(6 if fraction == "auto" else 3):
            began = time.perf_counter()
            optimizer.step()
            seconds.append(time.perf_counter() - began)
    return median(seconds[-3:]), optimizer


def main() -> None:
    torch.set_num_threads(1)
    print(
        "emulated, medians of 3. The error is that of the uncorrected model, at its worst fraction"
    )
    print(f"{'':20}{'chosen':>7}{'s':>7}{'best':>6}{'s':>7}{'over best':>10}{'error':>8}")
    for name, rates in MACHINES.items():
        auto_s, auto = timed(rates, "auto")
        model = auto._updater.model
        model.cpu_factor = model.link_factor = 1.0
        sweep, errors = {}, []
        for fraction in (n / 8 for n in range(9)):
            sweep[fraction], optimizer = timed(rates, fraction)
            lanes = model.lanes(
                Traffic("device", 0, 2), fraction, optimizer._updater.resident_share
            )
            errors.append(sweep[fraction] / (max(lanes) * SIZE * SUBGROUPS) - 1)
        best = min(sweep, key=sweep.get)
        print(
            f"{name:20}{auto.gpu_fraction:7.2f}{auto_s:7.3f}{best:6.2f}{sweep[best]:7.3f}"
            f"{auto_s / sweep[best] - 1:+10.1%}{max(errors, key=abs):+8.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
