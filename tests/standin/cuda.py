"""As much of `torch.cuda` as rankshift, transformers and DeepSpeed call."""

import os
from types import SimpleNamespace

import torch

from standin import NAME, gpu, graphs, streams
from standin.gpu import thread
from standin.tensors import index_of


class _On:
    def __init__(self, device):
        self.idx = index_of(device)

    def __enter__(self):
        self._before = thread.device
        streams.set_device(self.idx)

    def __exit__(self, *_):
        thread.device = self._before


def _properties(device="cuda"):
    return SimpleNamespace(
        name=NAME,
        uuid=f"GPU-{os.environ.get('SLURMD_NODENAME')}-{index_of(device)}",
        total_memory=gpu.current.memory_bytes,
        is_integrated=0,
        # transformers chooses its experts' kernel by these. With no bandwidth it takes grouped_mm.
        memory_clock_rate=0,
        memory_bus_width=0,
        pci_domain_id=0xFFFF,
        pci_bus_id=0,
        pci_device_id=0,
    )


def _register(address, size, flags):
    gpu.current.touch(thread.device)
    gpu.current.emulator.pinned[address] = size
    return 0


def _empty_cache():
    gpu.current.reserved = gpu.current.used


def _reset_peak(device=None):
    gpu.current.peak = gpu.current.used


def _free_and_total(device=None):
    """torch's allocator keeps its peak until it is told to let go."""
    return gpu.current.memory_bytes - gpu.current.reserved, gpu.current.memory_bytes


def _resize(storage, size, resize=torch.UntypedStorage.resize_):
    """FSDP2 frees a tensor's memory in this way, and keeps the tensor."""
    if hasattr(storage, "block"):
        storage.block.resize(size)
    return resize(storage, size)


def patches():
    runtime = SimpleNamespace(
        cudaHostRegister=_register,
        cudaHostUnregister=lambda address: gpu.current.emulator.pinned.pop(address),
    )
    names = {
        "is_available": lambda: True,
        "device_count": lambda: gpu.current.count,
        "current_device": lambda: thread.device,
        "set_device": streams.set_device,
        "device": _On,
        "get_device_name": lambda device=None: NAME,
        "get_device_properties": _properties,
        "get_device_capability": lambda device=None: gpu.current.capability,
        "get_sync_debug_mode": lambda: gpu.current.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(gpu.current, "sync_debug_mode", mode),
        "is_bf16_supported": lambda *_, **__: True,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "set_stream": streams.set_stream,
        "synchronize": streams.synchronize,
        "CUDAGraph": graphs.CUDAGraph,
        "is_current_stream_capturing": lambda: bool(thread.capture),
        "cudart": lambda: runtime,
        "nvtx.range_push": lambda name: None,
        "nvtx.range_pop": lambda: None,
        "empty_cache": _empty_cache,
        "mem_get_info": _free_and_total,
        "memory_allocated": lambda device=None: gpu.current.used,
        "max_memory_allocated": lambda device=None: gpu.current.peak,
        "reset_peak_memory_stats": _reset_peak,
    }
    return {f"torch.cuda.{name}": value for name, value in names.items()} | {
        # With a CUDA build of torch, this other interface would go on to ask the real driver.
        "torch.accelerator.is_available": lambda: False,
        "torch._C._host_emptyCache": lambda: None,
        "torch.UntypedStorage.resize_": _resize,
        "torch.Tensor.record_stream": lambda tensor, stream: None,
    }
