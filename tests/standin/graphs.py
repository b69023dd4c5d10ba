"""A CUDA graph: the recorded kernels run again on the same memory, and the Python does not."""

import weakref

import torch

from standin import gpu
from standin.gpu import DeviceError, storage_of, tensors_in, thread


class _Address:
    """Where a tensor lay. Like a real graph, it keeps no memory alive."""

    def __init__(self, tensor):
        storage = storage_of(tensor)
        self.storage, self.slot = weakref.ref(storage), getattr(storage, "slot", None)
        self.dtype = tensor.dtype
        self.view = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self, made):
        if (storage := made.get(self.slot, self.storage())) is None:
            raise DeviceError(f"a graph uses memory that has been freed: {self.dtype} {self.view}")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.view)


class CUDAGraph:
    def __init__(self):
        self._kernels, self._own = [], {}

    def capture_begin(self, **_):
        if not (thread.stream and thread.stream.queue):
            raise DeviceError("a graph cannot be recorded on the default stream")
        thread.capture, self._before = self, (gpu.current.used, gpu.current.peak)
        gpu.current.peak = 0

    def record(self, func, args, kwargs, written):
        """Recording changes no tensor that was there before."""
        is_own = all(getattr(storage_of(t), "slot", None) in self._own for t in written)
        result = func(*args, **kwargs) if is_own else written[0]
        slots = []
        for tensor in () if written else tensors_in([result]):
            storage = storage_of(tensor)
            storage.slot = object()
            self._own[storage.slot] = weakref.ref(storage)
            slots.append(storage.slot)
        # A number in host memory is part of the kernel.
        addresses = gpu.changed(
            (args, kwargs),
            torch.Tensor,
            lambda tensor: tensor.clone() if gpu.place_of(tensor) is None else _Address(tensor),
        )
        self._kernels.append((func, addresses, slots))
        return result

    def capture_end(self):
        thread.capture, device = None, gpu.current
        # The graph's own pool stays as large as it has been.
        self._pool = gpu.Block(thread.device, max(0, device.peak - device.used))
        device.peak = max(device.peak, self._before[1])
        self._write_results(lambda slot, storage: storage.fill_(255))

    def replay(self):
        made = {}
        gpu.current.replays += 1
        with gpu.raw():
            for func, addresses, slots in self._kernels:
                args, kwargs = gpu.changed(addresses, _Address, lambda at: at.tensor(made))
                results = map(storage_of, tensors_in([func(*args, **kwargs)]))
                made.update(zip(slots, results, strict=False))
        self._write_results(lambda slot, storage: storage.copy_(made[slot]))

    def _write_results(self, write):
        with gpu.raw():
            for slot, reference in self._own.items():
                if (storage := reference()) is not None:
                    write(slot, storage)
