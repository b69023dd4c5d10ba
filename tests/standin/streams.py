"""CUDA's streams and events. Each side stream is one of the emulator's, and so runs late."""

from concurrent.futures import Future

import torch

import emulator
from standin import gpu
from standin.gpu import DeviceError, place_of, thread


class Event:
    def __init__(self, *_, **__):
        self._reached = Future()
        self._reached.set_result(None)

    def record(self, stream=None):
        (stream or current_stream()).record_event(self)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        return self._reached.done()

    def synchronize(self):
        self._reached.result()
        gpu.current.note_wait()


class Stream:
    def __init__(self, device=None, is_default=False, **_):
        index = torch.device(device).index if isinstance(device, str | torch.device) else device
        self.device = torch.device("cuda", thread.device if index is None else index)
        self.queue = None
        if not is_default:
            gpu.current.touch(self.device.index)
            self.queue = gpu.current.emulator.stream()

    def record_event(self, event=None):
        event = event or Event()
        if self.queue:
            event._reached = self.queue.record().future
        return event

    def wait_event(self, event):
        if self.queue:
            self.queue.wait(emulator.Event(gpu.current.emulator, event._reached))
        else:
            event._reached.result()

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        self.record_event().synchronize()

    def catch_up(self):
        """For a kernel that the stand-in runs at once. On a GPU, this is no wait of the host."""
        if self.queue:
            self.queue.record().future.result()


def default_stream(device=None):
    return Stream(device, is_default=True)


def current_stream(device=None):
    default = default_stream(device)
    return thread.stream if thread.stream and thread.stream.device == default.device else default


def set_stream(stream):
    set_device(stream.device)
    thread.stream = stream


def set_device(device):
    index = device if isinstance(device, int) else torch.device(device).index
    gpu.current.touch(index)
    thread.device = index


def synchronize(device=None):
    for queue in gpu.current.emulator.streams:
        queue.record().future.result()
    gpu.current.note_wait()


def launch(func, args, kwargs, written, reads=True):
    """A kernel that only writes to its arguments can run late. Any other must give its result."""
    if thread.capture:
        return thread.capture.record(func, args, kwargs, written)
    stream = thread.stream
    if stream and stream.queue and written and func._schema.name.endswith("_"):
        # The caller may point its tensors elsewhere before the kernel runs.
        aliases, named = gpu.changed((args, kwargs), torch.Tensor, torch.Tensor.detach)
        stream.queue.run(gpu.raw()(lambda: func(*aliases, **named)))
        return args[0] if func._schema.returns else None
    if stream and reads:
        stream.catch_up()
    return func(*args, **kwargs)


def transfer(to, source, non_blocking=False):
    """Only a non-blocking copy of pinned memory lets the host go on."""
    is_upload, stream = place_of(source) is None, current_stream()
    host, device = (source, to) if is_upload else (to, source)
    if place_of(host) is not None:
        raise DeviceError("a copy between two GPUs")
    if thread.capture:
        raise DeviceError("a graph would repeat a copy from or to the host's memory")
    gpu.current.touch(place_of(device))
    if not (non_blocking and gpu.is_pinned(host)):
        stream.synchronize()
        return to.copy_(source)
    if is_upload or stream.queue:
        gpu.current.land()
        return launch(torch.ops.aten.copy_.default, (to, source), {}, [to])
    gpu.current.on_their_way.append((to, source.clone()))
    return to
