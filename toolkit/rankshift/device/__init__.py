"""Everything that differs between a GPU and a CPU."""

import os
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from rankshift.processes import libc

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def visible_gpus() -> int:
    return torch.cuda.device_count()


def _linear_on_cpu(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    """MKL repacks its right operand at each call, which few rows cannot repay. So swap the two."""
    rows = inputs.shape[:-1].numel()
    if torch.is_grad_enabled() or not 6 <= rows <= 48:
        return torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    outputs = torch.mm(layer.weight, inputs.reshape(rows, -1).t().contiguous()).t()
    outputs = outputs if layer.bias is None else outputs.add_(layer.bias)
    return outputs.view(*inputs.shape[:-1], -1)


class Device:
    """The GPU that a rank computes on, or the CPU where there is none."""

    def __init__(self, rank_on_node: int = 0) -> None:
        self.is_gpu = visible_gpus() > 0
        # Sites that bind one GPU to each task show every rank a single device.
        self.torch = (
            torch.device("cuda", rank_on_node % visible_gpus())
            if self.is_gpu
            else torch.device("cpu")
        )

    def configure(self, threads: int, reproducible: bool) -> None:
        """Set this process up to compute. Call it before any tensor reaches the device."""
        torch.set_num_threads(threads)
        if self.is_gpu:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.cuda.set_device(self.torch)
            torch.use_deterministic_algorithms(reproducible)
        elif hasattr(libc, "mallopt"):
            # glibc gives large blocks back at each free, and faulting them in again is slow.
            libc.mallopt(_M_MMAP_MAX, 0)
            libc.mallopt(_M_TRIM_THRESHOLD, -1)

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.torch) if self.is_gpu else "cpu"

    @property
    def identity(self) -> str | None:
        """Tells GPUs apart, also where every task calls its own number 0."""
        return str(torch.cuda.get_device_properties(self.torch).uuid) if self.is_gpu else None

    @property
    def memory_bytes(self) -> int | None:
        return torch.cuda.get_device_properties(self.torch).total_memory if self.is_gpu else None

    @property
    def backend(self) -> str:
        return "nccl" if self.is_gpu else "gloo"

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
        """Short completions share a masked attention call. A CPU pays for the masked part too."""
        return 256 if self.is_gpu else 128

    def tune(self, module: torch.nn.Module) -> None:
        """Give a model's layers the kernels that suit this device."""
        for layer in () if self.is_gpu else module.modules():
            if type(layer) is torch.nn.Linear and min(layer.weight.shape) >= 512:
                layer.forward = partial(_linear_on_cpu, layer)  # type: ignore[method-assign]

    @property
    def reproducible_gpu_fraction(self) -> float:
        """What `gpu_fraction: auto` means in a reproducible run, where nothing may be measured."""
        return 0.5 if self.is_gpu else 0.0

    def dtype(self, name: str) -> torch.dtype:
        if name == "auto":
            return torch.bfloat16 if self.is_gpu else torch.float32
        return getattr(torch, name)

    def mirror(self, host: torch.Tensor, reuse: torch.Tensor | None) -> torch.Tensor:
        """`host` as the device reads it: a copy on a GPU, and the same memory on a CPU."""
        return reuse.copy_(host) if self.is_gpu and reuse is not None else host.to(self.torch)

    def stow(self, values: torch.Tensor, host: torch.Tensor | None) -> torch.Tensor:
        """Add a device tensor to a sum in host memory, through one bounded staging buffer."""
        if not self.is_gpu:
            return values if host is None else host.add_(values)
        host = torch.zeros_like(values, device="cpu") if host is None else host
        size = self.block_elements
        staging = torch.empty(size, dtype=values.dtype, pin_memory=True)
        for total, block in zip(host.split(size), values.split(size), strict=True):
            total.add_(staging[: len(block)].copy_(block))
        return host

    def release_cached_memory(self) -> None:
        if self.is_gpu:
            torch.cuda.empty_cache()

    def process_group(
        self, store: dist.Store, rank: int, size: int, address: str, timeout: timedelta
    ) -> Any:
        """A bare NCCL or gloo group. The default group is left to vLLM and DeepSpeed."""
        if self.is_gpu:
            nccl = dist.ProcessGroupNCCL.Options()
            nccl._timeout = timeout
            return dist.ProcessGroupNCCL(store, rank, size, nccl)
        gloo = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        interface = os.environ.get("GLOO_SOCKET_IFNAME")
        where = {"interface": interface} if interface else {"hostname": address}
        gloo._devices = [dist.ProcessGroupGloo.create_device(**where)]
        gloo._timeout = timeout
        return dist.ProcessGroupGloo(store, rank, size, gloo)
