"""Measures this machine's cores, so that a CPU rank can be planned as a slow GPU."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import torch

from rankshift import host
from rankshift.config.gpus import Gpu
from rankshift.device import products
from rankshift.processes import allowed_cores

# Cores share their memory, and often their arithmetic, so several are measured at once.
_MOST_CORES = 4
_SIDE = 768
# More than a core's caches hold.
_READ_BYTES = 2**28
# A shared machine has slow spells, which must not decide a median.
_SPAN_S = 3
_LEAST_ROUNDS = 3


def measure_cpu(threads: int, width: int) -> Gpu:
    """Describe a rank that has so many threads, and computes with weights of `width` bytes."""
    dtype = torch.float32 if width == 4 else torch.bfloat16
    square = torch.ones(_SIDE, _SIDE, dtype=dtype)
    cores = min(_MOST_CORES, len(allowed_cores()))

    def measure(_: int) -> list[float]:
        weights = torch.ones(_READ_BYTES // (width * _SIDE), _SIDE, dtype=dtype)
        return _seconds_in_turns(
            lambda: square @ square,
            lambda: products.linear(square, square),
            lambda: weights @ square[0],
        )

    threads_before = torch.get_num_threads()
    with ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        by_core = list(pool.map(measure, range(cores)))
    torch.set_num_threads(threads_before)
    products_s, training_products_s, readings_s = zip(*by_core, strict=True)
    tflops = threads * 2 * _SIDE**3 / median(products_s) / 1e12
    gb_per_s = threads * _READ_BYTES / median(readings_s) / 1e9
    return Gpu(
        tflops=tflops,
        product_tflops=tflops,
        training_speedup=median(products_s) / median(training_products_s),
        memory_gib=host.total_bytes() / 2**30,
        memory_gb_per_s=gb_per_s,
        host_gb_per_s=gb_per_s,
        link_gb_per_s=gb_per_s / 2,
        network_gb_per_s=gb_per_s / 2,
        is_cpu=True,
    )


def _seconds_in_turns(*works: Callable[[], object]) -> list[float]:
    """Return each work's median time, with the works taking turns."""
    end = time.monotonic() + _SPAN_S
    rounds: list[list[float]] = []
    while len(rounds) < _LEAST_ROUNDS or time.monotonic() < end:
        rounds.append([_seconds(work) for work in works])
    return [median(seconds) for seconds in zip(*rounds, strict=True)]


def _seconds(work: Callable[[], object]) -> float:
    """Time the work by this thread's own clock, which other users' processes do not advance."""
    began = time.thread_time()
    work()
    return time.thread_time() - began
