"""`Functions` turns `cuda:N` into the CPU. `Operators` tags results, and refuses a mix."""

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from standin import gpu, kernels, nccl, streams
from standin.gpu import DeviceError, place_of, tensors_in, thread

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# Their result is a number, or has a shape that depends on values.
_WAITING = {
    *(aten._local_scalar_dense, aten.equal, aten.is_nonzero, aten.allclose, aten.nonzero),
    *(aten.masked_select, aten.bincount, aten._unique2, aten.unique_consecutive, aten.unique_dim),
    aten.repeat_interleave,
}


def index_of(device):
    """A GPU's number, or None for any other device."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return None
    return thread.device if device.index is None else device.index


def _call(func, args, kwargs, place, is_told):
    before = thread.place, thread.is_told
    thread.place, thread.is_told = place, is_told
    try:
        return func(*args, **kwargs)
    finally:
        thread.place, thread.is_told = before


def _move(tensor, index, dtype=None, non_blocking=False, copy=False):
    if place_of(tensor) == index:
        return tensor.to(dtype or tensor.dtype, copy=copy)
    moved = _call(torch.empty_like, [tensor], {"dtype": dtype}, index, True)
    return moved.copy_(tensor, non_blocking)


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if tensor.is_meta or device is None or device.type == "meta":
        return tensor.to(*args, copy=copy, **kwargs)
    index = place_of(args[0]) if args and isinstance(args[0], Tensor) else index_of(device)
    return _move(tensor, index, dtype, non_blocking, copy)


def _from_data(make, data, *args, device=None, **kwargs):
    if device is None or (index := index_of(device)) is None:
        return make(data, *args, device=device, **kwargs)
    return _move(make(data, *args, **kwargs), index)


def _new_tensor(like, data, dtype=None, device=None):
    return _from_data(torch.tensor, data, dtype=dtype or like.dtype, device=device or _device(like))


def _device(tensor):
    return tensor.device if (index := place_of(tensor)) is None else torch.device("cuda", index)


def _numpy(make, tensor, *args, **kwargs):
    if place_of(tensor) is not None:
        raise DeviceError("can't convert a cuda tensor to numpy")
    return make(tensor, *args, **kwargs)


def _pinned(tensor):
    if place_of(tensor) is not None:
        raise DeviceError("only host tensors can be pinned")
    gpu.current.touch(thread.device)
    gpu.storage_of(tensor).by_torch = True
    return tensor


def _deepcopy(tensor, memo):
    return tensor.__deepcopy__(memo) if place_of(tensor) is None else tensor.detach().clone()


def _rms_norm(inputs, shape, weight=None, eps=None):
    if place_of(inputs) is None:
        return F.rms_norm(inputs, shape, weight, eps)
    return kernels.rms_norm(inputs, weight, eps)[0]


_SPECIAL = {
    Tensor.device.__get__: _device,
    Tensor.is_cuda.__get__: lambda tensor: place_of(tensor) is not None,
    Tensor.is_cpu.__get__: lambda tensor: tensor.is_cpu and place_of(tensor) is None,
    Tensor.to: _to,
    Tensor.cpu: lambda tensor: _move(tensor, None),
    Tensor.cuda: lambda tensor, device=None: _move(
        tensor, index_of("cuda" if device is None else device)
    ),
    Tensor.tolist: lambda tensor: _move(tensor.detach(), None).tolist(),
    Tensor.numpy: partial(_numpy, Tensor.numpy),
    Tensor.__array__: partial(_numpy, Tensor.__array__),
    Tensor.__deepcopy__: _deepcopy,
    Tensor.pin_memory: lambda tensor: _pinned(tensor.clone()),
    Tensor.is_pinned: gpu.is_pinned,
    Tensor.new_tensor: _new_tensor,
    torch.tensor: partial(_from_data, torch.tensor),
    torch.as_tensor: partial(_from_data, torch.as_tensor),
    F.rms_norm: _rms_norm,
}


class Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if special := _SPECIAL.get(func):
            return _call(special, args, kwargs, None, False)
        if kwargs.get("pin_memory"):
            return _pinned(_call(func, args, kwargs | {"pin_memory": False}, None, True))
        if kwargs.get("device") is not None and func is not torch._C._nn._parse_to:
            if (index := index_of(kwargs["device"])) is not None:
                kwargs = kwargs | {"device": "cpu"}
            return _call(func, args, kwargs, index, True)
        first = next(tensors_in((*args, *kwargs.values())), None)
        return _call(func, args, kwargs, None if first is None else place_of(first), False)


@cache
def _written(func):
    """The places and names of the arguments that an operator writes to."""
    arguments = enumerate(func._schema.arguments)
    return [(at, each.name) for at, each in arguments if each.is_write]


class Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return _operate(func, args, kwargs or {})


def _operate(func, args, kwargs):
    if func.is_view or func.overloadpacket in (aten.set_, aten._unsafe_view):
        return func(*args, **kwargs)
    inputs = list(tensors_in((*args, *kwargs.values())))
    if func.namespace == "c10d":
        return nccl.through_torch(func, args, kwargs, inputs)
    if func is aten.copy_.default and place_of(args[0]) != place_of(args[1]):
        return streams.transfer(*args, **kwargs)
    places = [place_of(tensor) for tensor in inputs]
    index = next((place for place in places if place is not None), None)
    written = [args[at] if at < len(args) else kwargs.get(name) for at, name in _written(func)]
    written = list(tensors_in(written))
    if index is not None:
        _check(func, args, inputs, written)
    if not inputs or (thread.is_told and not written):
        index = thread.place
    if index is None:
        return func(*args, **kwargs)
    result = streams.launch(func, args, kwargs, written, reads=bool(inputs))
    for tensor in tensors_in([result]):
        gpu.put(tensor, index)
    return result


def _waits(func, inputs):
    if func.overloadpacket is aten._grouped_mm:
        # Without a kernel of its own, it reads the groups' sizes on the host and loops over them.
        return gpu.current.capability[0] not in (9, 10) or inputs[0].dtype != torch.bfloat16
    return func.overloadpacket in _WAITING


def _check(func, args, inputs, written):
    indexes = list(tensors_in(args[1])) if func.overloadpacket in _INDEXING else []
    on_host = [tensor for tensor in inputs if place_of(tensor) is None]
    for tensor in on_host:
        # CUDA takes a host tensor as a plain number, or as an index that it first uploads.
        is_number = not tensor.dim() and func.overloadpacket is not aten.stack
        is_index = any(tensor is index for index in indexes)
        if not (is_number or is_index) or any(tensor is each for each in written):
            raise DeviceError(f"{func} mixes host and device tensors")
    if _waits(func, inputs) or any(
        index.dtype == torch.bool or place_of(index) is None for index in indexes
    ):
        streams.current_stream().synchronize()
