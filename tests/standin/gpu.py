"""What a process knows of its GPU: which tensors lie there, its memory, and the host's waits."""

import threading
import warnings
from contextlib import contextmanager

import torch

from emulator import Emulator, random_delays

current = None


class DeviceError(RuntimeError):
    """A real GPU would have failed here, hung, or given a wrong result."""


class _Thread(threading.local):
    device = 0
    """As in CUDA, each new thread starts on GPU 0."""
    stream = None
    capture = None
    place = None
    """Where the running call makes its new tensors: a GPU's number, or None for the host."""
    is_told = False
    """Whether the call names that place, or only has arguments there."""


thread = _Thread()


class Gpu:
    def __init__(self, count, memory_bytes, capability):
        self.count, self.memory_bytes = count, memory_bytes
        self.capability = capability
        self.sync_debug_mode = "default"
        self.used = self.peak = self.reserved = self.allocations = self.waits = self.replays = 0
        self.emulator = Emulator(delay=random_delays(0))
        self.on_their_way = []
        """Copies to the host, on the default stream, for which nobody has waited yet."""
        self._index, self._lock = None, threading.RLock()

    def touch(self, index):
        if index >= self.count:
            raise DeviceError(f"there is no cuda:{index}")
        if self._index not in (None, index):
            raise DeviceError(f"a process on cuda:{self._index} makes a context on cuda:{index}")
        self._index = index

    def allocate(self, size):
        with self._lock:
            if self.used + size > self.memory_bytes:
                raise torch.OutOfMemoryError(f"CUDA out of memory: {self.used} + {size} bytes")
            self.used += size
            self.peak, self.reserved = max(self.peak, self.used), max(self.reserved, self.used)

    def note_wait(self):
        if thread.capture:
            raise DeviceError("the host waits for the device while a graph is being recorded")
        if self.sync_debug_mode == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        self.waits += 1
        self.land()

    def land(self):
        with raw():
            while self.on_their_way:
                torch.Tensor.copy_(*self.on_their_way.pop(0))
        if self.emulator.errors:
            raise self.emulator.errors[0]


class Block:
    """Device memory that is given back with this object. On a storage, it is the tag."""

    def __init__(self, index, size):
        self.index, self.size, self._gpu = index, 0, current
        current.touch(index)
        current.allocations += 1
        self.resize(size)

    def resize(self, size):
        self._gpu.allocate(size - self.size)
        self.size = size

    def __del__(self):
        self._gpu.allocate(-self.size)


@contextmanager
def raw():
    """Plain CPU tensors again, without autograd."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        if tensor.is_sparse:
            with raw():
                tensor = tensor._values()
        return tensor.untyped_storage()


def place_of(tensor):
    """Its GPU's number, or None."""
    block = getattr(storage_of(tensor), "block", None)
    return block and block.index


def put(tensor, index):
    storage = storage_of(tensor)
    if hasattr(storage, "block"):
        storage.block.resize(storage.nbytes())
    else:
        storage.block = Block(index, storage.nbytes())


def is_pinned(tensor):
    at, registered = tensor.data_ptr(), current.emulator.pinned.items()
    is_torchs = hasattr(storage_of(tensor), "by_torch")
    return is_torchs or any(start <= at < start + size for start, size in registered)


def changed(values, kind, change):
    """An operator's arguments, with each value of that kind changed."""
    if isinstance(values, kind):
        return change(values)
    if isinstance(values, dict):
        return {name: changed(value, kind, change) for name, value in values.items()}
    is_list = isinstance(values, list | tuple)
    return [changed(value, kind, change) for value in values] if is_list else values


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
