"""All that the update asks of a GPU. The tests put an emulated device behind the same interface."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import torch

from rankshift.offload import adamw

# Kept free of residents, for a step whose activations outgrow those of all earlier ones.
_HEADROOM_SHARE = 0.15


class Event(Protocol):
    def synchronize(self) -> None:
        """Block this thread until the stream has reached the event."""


class Stream(Protocol):
    """A queue of work for the device. No method blocks."""

    def upload(self, device: torch.Tensor, host: torch.Tensor) -> None: ...

    def download(self, host: torch.Tensor, device: torch.Tensor) -> None: ...

    def convert(self, to: torch.Tensor, source: torch.Tensor) -> None:
        """Copy within the device, to any dtype."""

    def update(
        self, state: Sequence[torch.Tensor], gradient: torch.Tensor, settings: adamw.Settings
    ) -> None: ...

    def record(self) -> Event:
        """Return an event that follows all work queued so far."""

    def wait(self, event: Event) -> None:
        """Hold back later work until the event."""


class Accelerator(Protocol):
    def current(self) -> Stream:
        """Return the stream on which the caller computes."""

    def stream(self) -> Stream:
        """Make a new stream."""

    def adopt_thread(self) -> None:
        """Bind a new thread to this GPU. Without that it would take memory on GPU 0."""

    def holds(self, tensor: torch.Tensor) -> bool: ...

    def empty(self, elements: int) -> torch.Tensor:
        """Allocate so many fp32 values in device memory."""

    def spare_bytes(self) -> int:
        """Return the memory that no step has needed yet. It is negative when that gets tight."""

    def release(self) -> None:
        """Give freed memory back to the driver."""

    def numa_node(self) -> int | None: ...

    def pin(self, host: torch.Tensor) -> str | None:
        """Pin a tensor in place. Returns the reason if that fails."""

    def unpin(self, host: torch.Tensor) -> None: ...


def accelerator_for(device: torch.device) -> Accelerator | None:
    return Cuda(device) if device.type == "cuda" else None


class CudaStream:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream

    def convert(self, to: torch.Tensor, source: torch.Tensor) -> None:
        with torch.cuda.stream(self._stream):
            to.copy_(source, non_blocking=True)

    def upload(self, device: torch.Tensor, host: torch.Tensor) -> None:
        self.convert(device, host)

    def download(self, host: torch.Tensor, device: torch.Tensor) -> None:
        self.convert(host, device)

    def update(
        self, state: Sequence[torch.Tensor], gradient: torch.Tensor, settings: adamw.Settings
    ) -> None:
        with torch.cuda.stream(self._stream):
            adamw.update([state], [gradient], settings)

    def record(self) -> Event:
        # A blocking event lets its waiter sleep, and so leaves the core to the CPU's share.
        return self._stream.record_event(torch.cuda.Event(blocking=True))

    def wait(self, event: Any) -> None:
        self._stream.wait_event(event)


class Cuda:
    """An NVIDIA GPU, or an AMD one: torch presents ROCm under the same names."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # torch keeps a pool for each stream. With one of our own, we take no activation's block.
        self._pool = torch.cuda.Stream(device)

    def current(self) -> Stream:
        return CudaStream(torch.cuda.current_stream(self._device))

    def stream(self) -> Stream:
        return CudaStream(torch.cuda.Stream(self._device))

    def adopt_thread(self) -> None:
        torch.cuda.set_device(self._device)

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self._device

    def empty(self, elements: int) -> torch.Tensor:
        with torch.cuda.stream(self._pool):
            memory = torch.empty(elements, dtype=torch.float32, device=self._device)
        # In deterministic mode `empty` also fills, which must not land on a later copy.
        self._pool.synchronize()
        return memory

    def spare_bytes(self) -> int:
        # torch's allocator holds on to its peak, so what the driver calls free was never needed.
        free, total = torch.cuda.mem_get_info(self._device)
        return free - int(_HEADROOM_SHARE * total)

    def release(self) -> None:
        torch.cuda.empty_cache()

    def numa_node(self) -> int | None:
        gpu: Any = torch.cuda.get_device_properties(self._device)
        address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        try:
            node = int(Path("/sys/bus/pci/devices", address, "numa_node").read_text())
        except OSError:
            return None
        return node if node >= 0 else None

    def pin(self, host: torch.Tensor) -> str | None:
        with torch.cuda.device(self._device):
            error = int(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0))
        if not error:
            return None
        # CUDA keeps a failed call's error until someone reads it, which torch does after a kernel.
        with suppress(RuntimeError):
            torch.ones(1, device=self._device)
        return f"CUDA error {error}"

    def unpin(self, host: torch.Tensor) -> None:
        torch.cuda.cudart().cudaHostUnregister(host.data_ptr())
