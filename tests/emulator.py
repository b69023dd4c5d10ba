"""A GPU made of threads: each stream runs its queue late, at set rates, in memory of its own."""

import math
import random
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch

from rankshift.offload.adamw import update


class Emulator:
    def __init__(
        self,
        link=math.inf,
        gpu_update=math.inf,
        delay=lambda stream: 0,
        capacity=0,
        pins=math.inf,
        ignored_line=None,
    ):
        """Rates are in fp32 values a second. `delay` is asked before each piece of work, with the
        stream's number. Pinning fails after `pins` blocks. A wait on `ignored_line` does nothing.
        """
        self.engines = {"up": Engine(link), "down": Engine(link), "compute": Engine(gpu_update)}
        self.delay, self.capacity, self.ignored_line = delay, capacity, ignored_line
        self.pins, self.pinned, self.allocated, self.errors, self.streams = pins, {}, {}, [], []
        self._current = self.stream()

    def current(self):
        return self._current

    def stream(self):
        self.streams.append(Stream(self, len(self.streams)))
        return self.streams[-1]

    def adopt_thread(self):
        pass

    def holds(self, tensor):
        return not getattr(tensor, "stays_on_cpu", False)

    def empty(self, elements):
        memory = np.full(elements, np.nan, np.float32)
        self.allocated[memory.ctypes.data] = memory.nbytes
        weakref.finalize(memory, self.allocated.pop, memory.ctypes.data)
        return torch.from_numpy(memory)

    def owns(self, tensor):
        return tensor.untyped_storage().data_ptr() in self.allocated

    def spare_bytes(self):
        return self.capacity - sum(list(self.allocated.values()))

    def release(self):
        pass

    def numa_node(self):
        return 0

    def pin(self, host):
        if len(self.pinned) >= self.pins:
            return "an emulated failure"
        self.pinned[host.data_ptr()] = host.nbytes

    def unpin(self, host):
        del self.pinned[host.data_ptr()]

    def ignores_caller(self):
        frame = sys._getframe(2)
        return (frame.f_code.co_filename, frame.f_lineno) == self.ignored_line


class Engine:
    """One direction of the link, or the cores. Streams that use it take turns."""

    def __init__(self, rate):
        self.rate, self.values, self._free_at, self._lock = rate, 0, 0.0, threading.Lock()

    @contextmanager
    def busy(self, values):
        with self._lock:
            self.values += values
            end = self._free_at = max(self._free_at, time.perf_counter()) + values / self.rate
        yield
        time.sleep(max(0.0, end - time.perf_counter()))


class Event:
    def __init__(self, device, future):
        self.device, self.future = device, future

    def synchronize(self):
        if not self.device.ignores_caller():
            self.future.result()
        if self.device.errors:
            raise self.device.errors[0]


class Stream:
    def __init__(self, device, number):
        self._device, self._number, self._thread = device, number, ThreadPoolExecutor(1)

    def upload(self, device, host):
        assert device.dtype == host.dtype and not self._device.owns(host)
        self._queue("up", host.nbytes / 4, lambda: device.copy_(host))

    def download(self, host, device):
        assert device.dtype == host.dtype and not self._device.owns(host)
        self._queue("down", host.nbytes / 4, lambda: host.copy_(device))

    def convert(self, to, source):
        self.run(lambda: to.copy_(source))

    def update(self, state, gradient, settings):
        assert all(map(self._device.owns, (*state, gradient)))
        self._queue("compute", len(gradient), lambda: update([state], [gradient], settings))

    def run(self, work):
        self._queue(None, 0, work)

    def record(self):
        return Event(self._device, self._thread.submit(lambda: None))

    def wait(self, event):
        if not self._device.ignores_caller():
            self._thread.submit(event.future.result)

    def _queue(self, engine, values, work):
        def run():
            if seconds := self._device.delay(self._number):
                time.sleep(seconds)
            try:
                with self._device.engines.get(engine, Engine(math.inf)).busy(values):
                    work()
            except Exception as error:
                self._device.errors.append(error)

        self._thread.submit(run)


def random_delays(seed, longest_s=5e-4):
    rng = random.Random(seed)
    return lambda stream: rng.choice([0, 0, rng.uniform(0, longest_s)])


def behind(module, device):
    """Have a module of rankshift take `device` for the GPU."""
    return mock.patch(f"rankshift.{module}.accelerator_for", lambda _: device)


@contextmanager
def in_a_job():
    """A rank's update gets an emulated GPU, and its weights become a copy, as on a real one."""

    def device_copy(self, host, reuse):
        return host.clone() if reuse is None else reuse.copy_(host)

    device = Emulator(link=2e7, delay=random_delays(0), capacity=2**30)
    with (
        behind("worker.job", device),
        mock.patch("rankshift.device.Device.device_copy", device_copy),
    ):
        yield
