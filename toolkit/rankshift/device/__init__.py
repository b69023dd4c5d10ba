"""Everything that differs between a GPU and a CPU."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rankshift.device import kernels
from rankshift.device.graphs import Graphed, Step
from rankshift.host import physical_bytes
from rankshift.processes import libc

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
# Three blocks for each of an H100's 132 multiprocessors.
_BUSY_BLOCKS = 396
_LEAST_KEYS_A_PART = 512


def visible_gpus() -> int:
    return torch.cuda.device_count()


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Copy values to the device. A plain copy would make the host wait for a GPU's queue."""
    host = torch.as_tensor(values, dtype=dtype)
    if device.type == "cpu":
        return host
    return host.contiguous().pin_memory().to(device, non_blocking=True)


def logits_per_chunk(gpu_bytes: float | None) -> int:
    """How many logits exist at once. A GPU needs a thousand rows to be busy: 2^28 on 80 GB."""
    if not gpu_bytes:
        return 2**25
    most = int(gpu_bytes) // 256
    return 1 << (most.bit_length() - 1)


class Pace(NamedTuple):
    """How the `torch` engine decodes."""

    burst: int
    """Steps between two looks at the tokens."""
    stretch: int
    """The most steps for which rows and shapes stay fixed. Rows that end meanwhile ride along."""
    alignment: int
    """The keys of an attention call come in multiples of this."""


# A CPU pays for every row and key, and nothing for a wait or a launch.
CPU_PACE = Pace(1, 1, 1)
GPU_PACE = Pace(16, 256, 16)


class Device:
    """The GPU that a rank computes on, or the CPU where there is none."""

    def __init__(self, rank_on_node: int = 0, ranks_per_gpu: int = 1) -> None:
        self.is_gpu = visible_gpus() > 0
        self.is_shared = self.is_gpu and ranks_per_gpu > 1
        self.pace = GPU_PACE if self.is_gpu else CPU_PACE
        # Sites that bind one GPU to each task show every rank a single device.
        if self.is_gpu:
            self.torch = torch.device("cuda", rank_on_node % visible_gpus())
        else:
            self.torch = torch.device("cpu")

    def configure(self, threads: int, reproducible: bool) -> None:
        """Set this process up to compute. Call it before any tensor reaches the device."""
        torch.set_num_threads(threads)
        if self.is_gpu:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.cuda.set_device(self.torch)
            # From torch 2.15 a default NCCL group takes this GPU, or else guesses one by its rank.
            os.environ["LOCAL_RANK"] = str(self.torch.index)
            torch.use_deterministic_algorithms(reproducible)
            # That mode would also fill each new tensor, such as 40 GiB of layers' inputs at 70B.
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
            # cuDNN's attention plans anew for each shape, and nearly all of ours are new.
            torch.backends.cuda.enable_cudnn_sdp(False)
        elif hasattr(libc, "mallopt"):
            # glibc gives large blocks back at each free, and faulting them in again is slow.
            libc.mallopt(_M_MMAP_MAX, 0)
            libc.mallopt(_M_TRIM_THRESHOLD, -1)

    @contextmanager
    def same_bits(self, wanted: bool) -> Iterator[None]:
        """Use deterministic kernels for a while, beside an engine that may have none."""
        earlier = torch.are_deterministic_algorithms_enabled()
        is_new = wanted and self.is_gpu and not earlier
        if is_new:
            torch.use_deterministic_algorithms(True)
        yield
        if is_new:
            torch.use_deterministic_algorithms(False)

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.torch) if self.is_gpu else "cpu"

    @property
    def identity(self) -> str | None:
        """The GPU's UUID, which tells GPUs apart even where every task calls its own number 0."""
        return str(torch.cuda.get_device_properties(self.torch).uuid) if self.is_gpu else None

    @property
    def memory_bytes(self) -> int | None:
        return torch.cuda.get_device_properties(self.torch).total_memory if self.is_gpu else None

    @property
    def unified_bytes(self) -> int | None:
        """The node's memory, where the host and its GPUs have one between them, as on an MI300A."""
        if not self.is_gpu:
            return None
        is_integrated = torch.cuda.get_device_properties(self.torch).is_integrated
        return physical_bytes() if is_integrated or "MI300A" in self.name else None

    @property
    def backend(self) -> str:
        # NCCL refuses two ranks on one GPU.
        return "nccl" if self.is_gpu and not self.is_shared else "gloo"

    @property
    def wire(self) -> torch.device:
        """Where a tensor must lie to travel on a `process_group`."""
        return self.torch if self.backend == "nccl" else torch.device("cpu")

    @property
    def reproducible_threads(self) -> int:
        """What `threads: auto` means in a reproducible run. The count changes a CPU's bits."""
        return 4 if self.is_gpu else 1

    @property
    def block_elements(self) -> int:
        """How much of a large tensor to work on at once. A CPU's block fits its cache."""
        return 2**24 if self.is_gpu else 2**16

    @property
    def attention_block_tokens(self) -> int:
        """How many tokens of short completions share one masked attention call."""
        # A CPU pays for the masked part too.
        return 256 if self.is_gpu else 128

    @cached_property
    def logits_per_chunk(self) -> int:
        return logits_per_chunk(self.memory_bytes)

    def tune(self, module: torch.nn.Module) -> None:
        """Give a model's layers the kernels that suit this device."""
        module.apply(kernels.tune_for_gpu if self.is_gpu else kernels.tune_for_cpu)

    def has_flash(self, dtype: torch.dtype, head_size: int) -> bool:
        is_half = dtype.itemsize == 2
        return self.is_gpu and is_half and kernels.flash_works(self.torch, dtype, head_size)

    def key_parts(self, rows: int, keys: torch.Tensor, length: int) -> int:
        """Into how many parts decoding cuts each row of keys, so that a GPU has enough blocks."""
        heads, size = keys.shape[-2:]
        parts = min(math.ceil(_BUSY_BLOCKS / (rows * heads)), length // _LEAST_KEYS_A_PART)
        is_cut = self.is_gpu and parts > 1 and kernels.parts_work(self.torch, keys.dtype, size)
        return parts if is_cut else 1

    def repeated(self, step: Step, times: int) -> Step:
        """The fastest form of a step that will be called so often. See `Graphed` for its rules."""
        # Recording costs about as much as a few steps without a graph.
        return Graphed(step, self._graph_stream) if self.is_gpu and times >= 8 else step

    @cached_property
    def _graph_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.torch)

    @property
    def reproducible_gpu_fraction(self) -> float:
        """What `gpu_fraction: auto` means in a reproducible run, where nothing may be measured."""
        return 0.5 if self.is_gpu else 0.0

    def dtype(self, name: str) -> torch.dtype:
        if name == "auto":
            return torch.bfloat16 if self.is_gpu else torch.float32
        return getattr(torch, name)

    def device_copy(self, host: torch.Tensor, reuse: torch.Tensor | None) -> torch.Tensor:
        """Return `host` as the device reads it: a copy on a GPU, and the same memory on a CPU."""
        if self.is_gpu and reuse is not None:
            return reuse.copy_(host)
        return host.to(self.torch)

    def add_to_host(self, values: torch.Tensor, host: torch.Tensor) -> None:
        """Add a device tensor to a sum in host memory, through one bounded staging buffer."""
        size = max(1, min(self.block_elements, len(values)))
        staging = torch.empty(size, dtype=values.dtype, pin_memory=self.is_gpu)
        for total, block in zip(host.split(size), values.split(size), strict=True):
            total.add_(staging[: len(block)].copy_(block))

    def release_cached_memory(self) -> None:
        if self.is_gpu:
            torch.cuda.empty_cache()

    def process_group(
        self, store: dist.Store, rank: int, size: int, address: str, timeout: timedelta
    ) -> Any:
        """Make a bare NCCL or gloo group. The default group is left to vLLM and DeepSpeed."""
        if self.backend == "nccl":
            nccl = dist.ProcessGroupNCCL.Options()
            nccl._timeout = timeout
            return dist.ProcessGroupNCCL(store, rank, size, nccl)
        gloo = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        interface = os.environ.get("GLOO_SOCKET_IFNAME")
        where = {"interface": interface} if interface else {"hostname": address}
        gloo._devices = [dist.ProcessGroupGloo.create_device(**where)]
        gloo._timeout = timeout
        return dist.ProcessGroupGloo(store, rank, size, gloo)
