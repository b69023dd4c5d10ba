"""Pinned host memory of exact size. torch's own pinned allocator rounds up to a power of two."""

import logging
import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

log = logging.getLogger("rankshift")


def allocate(elements: int) -> torch.Tensor:
    """fp32 zeros on pages of their own, which is what pinning works on."""
    if not elements:
        return torch.zeros(0)
    pages = mmap.mmap(-1, 4 * elements, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    # Touching the pages makes a lack of memory show at the start, and not in the first update.
    return torch.frombuffer(pages, dtype=torch.float32).zero_()


@contextmanager
def pinned(tensor: torch.Tensor, device: torch.device) -> Iterator[None]:
    """Pin a host tensor in place for copies to and from `device`. A CPU needs no pinning."""
    if device.type != "cuda" or not tensor.numel():
        yield
        return
    runtime = torch.cuda.cudart()
    if error := int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
        log.warning("cannot pin host memory (CUDA error %d), so copies will be slower.", error)
        _forget_last_error(device)
        yield
        return
    yield
    runtime.cudaHostUnregister(tensor.data_ptr())


def _forget_last_error(device: torch.device) -> None:
    # CUDA keeps a failed call's error until someone reads it, which torch does after a kernel.
    try:
        torch.ones(1, device=device)
    except RuntimeError:
        return
