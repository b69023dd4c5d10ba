"""Pinned host memory of exact size. torch's own pinned allocator rounds up to a power of two."""

import ctypes
import mmap
import platform
import weakref
from collections.abc import Sequence
from contextlib import suppress

import torch

from rankshift.errors import InputError
from rankshift.host import available_bytes, gib
from rankshift.offload.accelerator import Accelerator
from rankshift.printing import log
from rankshift.processes import libc

_CACHE_LINE_ELEMENTS = 16
_SYS_MBIND = {"x86_64": 237, "aarch64": 235, "ppc64le": 259}
_MPOL_PREFERRED = 1


class HostMemory:
    """Allocates for one device, and keeps what it has pinned alive until `close`."""

    def __init__(self, accelerator: Accelerator | None) -> None:
        self._accelerator = accelerator
        self._has_warned = False
        self._pinned: list[torch.Tensor] = []
        self.close = weakref.finalize(self, _unpin, accelerator, self._pinned)
        self.close.atexit = False

    def arena(self, sizes: Sequence[int]) -> list[torch.Tensor]:
        """Allocate fp32 zeros of these sizes, side by side in one block."""
        padded = [size + -size % _CACHE_LINE_ELEMENTS for size in sizes]
        size_bytes = 4 * sum(padded)
        if not size_bytes:
            return [torch.zeros(0, dtype=torch.float32) for _ in sizes]
        available = available_bytes()
        if size_bytes > available:
            raise InputError(
                f"the optimizer's state needs {gib(size_bytes)} of host memory, and "
                f"{gib(available)} is available. Ask for more memory, or for more nodes."
            )
        pages = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        block = torch.frombuffer(pages, dtype=torch.float32)
        node = self._accelerator.numa_node() if self._accelerator else None
        if node is not None:
            _prefer_node(block, node)
        # Touching the pages makes a lack of memory show at the start, and not in the first update.
        self.pin(block.zero_())
        return [part[:size] for part, size in zip(block.split(padded), sizes, strict=True)]

    def pin(self, tensor: torch.Tensor) -> None:
        """Pin a tensor if there is a GPU. Copies work without this too, only more slowly."""
        if self._accelerator is None:
            return
        reason = self._accelerator.pin(tensor)
        if reason is None:
            self._pinned.append(tensor)
        elif not self._has_warned:
            self._has_warned = True
            log.warning(
                "cannot pin host memory (%s), so copies will be slower. Check `ulimit -l`.", reason
            )


def _unpin(accelerator: Accelerator | None, tensors: list[torch.Tensor]) -> None:
    while accelerator and tensors:
        accelerator.unpin(tensors.pop())


def _prefer_node(block: torch.Tensor, node: int) -> None:
    """Ask that untouched pages come from this NUMA node. A refusal costs only speed."""
    mbind = _SYS_MBIND.get(platform.machine())
    if not mbind:
        return
    words = node // 64 + 1
    mask = (ctypes.c_ulong * words)()
    mask[words - 1] = 1 << (node % 64)
    libc.syscall(
        ctypes.c_ulong(mbind),
        ctypes.c_ulong(block.data_ptr()),
        ctypes.c_ulong(block.nbytes),
        ctypes.c_ulong(_MPOL_PREFERRED),
        mask,
        ctypes.c_ulong(64 * words + 1),
        ctypes.c_ulong(0),
    )
