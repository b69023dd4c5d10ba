"""NCCL's rules, over gloo: device tensors only, one order on all members, teardown together."""

import os
import zlib
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from standin import gpu, streams
from standin.gpu import DeviceError

PATIENCE = timedelta(seconds=90)
_default_is_nccl = False


def _meet(gloo, call, tensors=()):
    """Return when every member has come to the same call."""
    if any(gpu.place_of(tensor) is None for tensor in tensors):
        raise DeviceError(f"NCCL's {call} is given a host tensor")
    streams.current_stream().catch_up()
    with gpu.raw():
        what = f"{call} of {[(tensor.numel(), tensor.dtype) for tensor in tensors]}"
        own = torch.tensor([zlib.crc32(what.encode())])
        everyone = [torch.zeros_like(own) for _ in range(gloo.size())]
        try:
            gloo.allgather([everyone], [own]).wait(PATIENCE)
        except RuntimeError:
            raise DeviceError(f"NCCL would hang in {what}: a member does not come") from None
        if any(other != own for other in everyone):
            raise DeviceError(f"NCCL would hang in {what}: a member makes another call")


class ProcessGroupNCCL:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        settings = dist.ProcessGroupGloo._Options()
        settings._devices = [dist.ProcessGroupGloo.create_device(interface="lo")]
        settings._timeout = options._timeout
        self._gloo = dist.ProcessGroupGloo(store, rank, size, settings)
        if os.environ.get("NCCL_DEBUG") == "INFO":
            Path(os.environ["NCCL_DEBUG_FILE"]).write_text("NCCL INFO Using network Socket\n")

    def _run(self, name, tensors, *options):
        _meet(self._gloo, f"{name} {[each.rootRank for each in options]}", tensors)
        with gpu.raw():
            (work := getattr(self._gloo, name)(tensors, *options)).wait()
        return work

    def reduce(self, tensors, options):
        return self._run("reduce", tensors, options)

    def alltoall_base(self, received, values, *counts):
        if any(gpu.place_of(tensor) is None for tensor in (received, values)):
            raise DeviceError("NCCL's alltoall is given a host tensor")
        _meet(self._gloo, f"alltoall of {values.dtype}")
        with gpu.raw():
            (work := self._gloo.alltoall_base(received, values, *counts)).wait()
        return work

    def allreduce(self, tensors):
        return self._run("allreduce", tensors)

    def shutdown(self):
        _meet(self._gloo, "teardown")


def _gloo_of(group):
    return group._get_backend(torch.device("cpu"))


def through_torch(func, args, kwargs, tensors):
    """A collective on the default group, or on one made from it."""
    if _default_is_nccl:
        boxed = next(each for each in args if isinstance(each, torch.ScriptObject))
        is_barrier = func.overloadpacket is torch.ops.c10d.barrier
        _meet(_gloo_of(dist.ProcessGroup.unbox(boxed)), func, () if is_barrier else tensors)
    else:
        streams.current_stream().catch_up()
    result = func(*args, **kwargs)
    work = result[-1] if isinstance(result, tuple) else result
    c10d.Work.unbox(work).wait()
    return result


def patches():
    init, destroy = dist.init_process_group, dist.destroy_process_group
    backend_of = dist.get_backend

    def init_process_group(backend=None, *args, **kwargs):
        global _default_is_nccl
        _default_is_nccl = backend == "nccl"
        init("gloo", *args, **kwargs)

    def destroy_process_group(group=None):
        if _default_is_nccl:
            _meet(_gloo_of(group or dist.group.WORLD), "teardown")
        destroy(group)

    def get_backend(group=None):
        """DeepSpeed would send its tensors by way of the host if it heard of gloo."""
        return "nccl" if _default_is_nccl else backend_of(group)

    return {
        "torch.distributed.get_backend": get_backend,
        "torch.distributed.ProcessGroupNCCL": ProcessGroupNCCL,
        "torch.distributed.init_process_group": init_process_group,
        "torch.distributed.destroy_process_group": destroy_process_group,
    }
