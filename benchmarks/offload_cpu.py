"""InterleavedAdamW beside torch's fused AdamW on the CPU alone: update time and host memory."""

import argparse
import time
from statistics import median

import psutil
import torch

from rankshift.offload import InterleavedAdamW

LAYERS = 12


def parameters(elements: int) -> list[torch.nn.Parameter]:
    """Shaped like a transformer's: six matrices and two vectors in each layer."""
    width = round((elements / LAYERS / 12) ** 0.5)
    shapes = [(width, width)] * 4 + [(4 * width, width)] * 2 + [(width,)] * 2
    params = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes * LAYERS]
    for parameter in params:
        parameter.grad = torch.randn_like(parameter)
    return params


def compare(elements: int, repeats: int) -> str:
    params, process = parameters(elements), psutil.Process()
    before = process.memory_info().rss
    (ours := InterleavedAdamW(params)).step()
    used = process.memory_info().rss - before
    (fused := torch.optim.AdamW(params, fused=True)).step()
    seconds: dict[torch.optim.Optimizer, list[float]] = {fused: [], ours: []}
    for optimizer in [fused, ours] * repeats:
        began = time.perf_counter()
        optimizer.step()
        seconds[optimizer].append(time.perf_counter() - began)
    fused_s, ours_s = map(median, seconds.values())
    needed = 8 * sum(parameter.numel() for parameter in params)
    return (
        f"{elements:12,}{1e3 * fused_s:10.1f}{1e3 * ours_s:16.1f}{fused_s / ours_s:7.2f}x"
        f"{used / needed:15.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=31)
    args = parser.parse_args()
    # The first optimizer of a process imports more of torch, which is not state.
    InterleavedAdamW(parameters(10_000)).step()
    print(f"measured, medians of {args.repeats}, {torch.get_num_threads()} threads")
    print(
        f"{'parameters':>12}{'fused ms':>10}{'interleaved ms':>16}{'speed':>8}{'memory / need':>15}"
    )
    for elements in (10**7, 10**8):
        print(compare(elements, args.repeats))


if __name__ == "__main__":
    main()
