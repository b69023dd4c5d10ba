"""Runs torch code at any size without doing its arithmetic, and counts what a GPU would need.

A fake tensor is a CPU tensor whose pages are never touched, so it takes no memory. An operation
only works out its results' shapes. Small tensors of whole numbers, such as the bounds of packed
sequences, keep their true values, and other small tensors hold zeros.
"""

import mmap
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from rankshift.device import Device, kernels

_SMALL_ELEMENTS = 8192
# Linux may refuse a larger allocation, unless it is told that the pages need no reserve.
_MOST_RESERVED_BYTES = 2**32
_MAP_NORESERVE = 0x4000
# These do no arithmetic, or have a result that follows from the values of a small tensor.
_NEVER_FAKED = ("_unsafe_view", "set_", "lift_fresh", "is_pinned", "_local_scalar_dense", "nonzero")
# These touch only as many values of their largest operand as the other one has.
_COPIES = ("copy_", "embedding", "gather", "index", "index_select")


@dataclass
class Counts:
    """What one GPU has needed."""

    peak_bytes: int = 0
    peak_pinned_bytes: int = 0
    kernels: int = 0
    flops: Counter[str] = field(default_factory=Counter)
    """By kind: `products` and `attention`. Those of the `forward` pass are also counted apart."""
    memory_bytes: int = 0
    """What the kernels that multiply no matrices have read and written."""
    received: Counter[tuple[str, tuple[int, ...]]] = field(default_factory=Counter)
    """The bytes from other ranks, by the kind of collective and its ranks."""


def untouched(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    size = torch.Size(shape).numel() * dtype.itemsize
    if size < _MOST_RESERVED_BYTES:
        return torch.empty_strided(shape, strides, dtype=dtype)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=dtype).as_strided(shape, strides)


class FakeKernels(TorchDispatchMode):
    """Tensors that are made under it count as the GPU's, unless they are pinned."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()
        self._sizes: dict[int, int] = {}
        self._bytes = 0
        self._pinned_bytes = 0
        self._results: dict[Any, Any] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Fake all operations. FSDP2 also frees a storage by resizing it, which is no operation."""
        resize = torch.UntypedStorage.resize_

        def counted_resize(storage: torch.UntypedStorage, size: int) -> Any:
            if id(storage) in self._sizes:
                self._set_size(id(storage), size)
            return resize(storage, size)

        with mock.patch.object(torch.UntypedStorage, "resize_", counted_resize), self:
            yield

    def start_counting(self) -> Counts:
        self.counts = Counts(self._bytes, self._pinned_bytes)
        return self.counts

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = op.overloadpacket.__name__
        if op.is_view or op.namespace == "profiler" or name in _NEVER_FAKED:
            return op(*args, **kwargs)
        if op.namespace == "c10d":
            return self._collective(op, name, args, kwargs)
        inputs = _tensors((args, kwargs))
        if any(each.is_meta for each in inputs) or kwargs.get("device") == torch.device("meta"):
            return op(*args, **kwargs)
        if name == "_pin_memory":
            return args[0]
        is_pinned = kwargs.pop("pin_memory", False)
        is_in_place = op._schema.is_mutable
        result = kwargs.get("out", args[0]) if is_in_place else self._shapes(op, args, kwargs)
        if all(map(_keeps_its_values, inputs + _tensors(result))):
            return op(*args, **kwargs)
        if not is_in_place:
            result = tree_map_only(Tensor, partial(self._allocate, is_pinned=is_pinned), result)
        if "empty" not in name:
            self._count(name, inputs, _tensors(result))
        return result if op._schema.returns else None

    def _shapes(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Return an operation's results on the meta device. Each layer asks for the same ones."""
        leaves, structure = tree_flatten((args, kwargs))
        key = (op, structure, *map(_described, leaves))
        if key not in self._results:
            args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
            if any(argument.name == "device" for argument in op._schema.arguments):
                kwargs["device"] = torch.device("meta")
            self._results[key] = op(*args, **kwargs)
        return self._results[key]

    def _allocate(self, like: Tensor, is_pinned: bool = False) -> Tensor:
        tensor = untouched(like.shape, like.stride(), like.dtype)
        if tensor.numel() <= _SMALL_ELEMENTS:
            tensor.zero_()
        storage = tensor.untyped_storage()
        if is_pinned:
            self._add_pinned(storage.nbytes())
            weakref.finalize(storage, self._add_pinned, -storage.nbytes())
        else:
            self._set_size(id(storage), storage.nbytes())
            weakref.finalize(storage, self._forget, id(storage))
        return tensor

    def _set_size(self, storage: int, size: int) -> None:
        self._bytes += size - self._sizes.get(storage, 0)
        self._sizes[storage] = size
        self.counts.peak_bytes = max(self.counts.peak_bytes, self._bytes)

    def _forget(self, storage: int) -> None:
        self._bytes -= self._sizes.pop(storage)

    def _add_pinned(self, size: int) -> None:
        self._pinned_bytes += size
        self.counts.peak_pinned_bytes = max(self.counts.peak_pinned_bytes, self._pinned_bytes)

    def _count(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.counts.kernels += 1
        if name in ("mm", "bmm", "addmm", "_grouped_mm"):
            left, right = inputs[1:3] if name == "addmm" else inputs[:2]
            self._add_flops("products", 2 * left.numel() * right.shape[-1])
        elif name == "_varlen_attn":
            self._add_flops("attention", _attention_flops(inputs))
        elif name == "_varlen_attn_backward":
            query = inputs[1]
            keys = len(inputs[2]) * query[0].numel()
            self._add_flops("attention", 2.5 * _attention_flops(inputs[1:]))
            # FlashAttention 2 has the queries' gradient in fp32, and those of the keys and the
            # values once for each head of the queries.
            self._allocate(torch.empty(query.numel() + keys, dtype=torch.float32, device="meta"))
        elif name in _COPIES:
            self.counts.memory_bytes += 2 * sum(map(_bytes_of, outputs))
        elif name == "scatter_add_":
            self.counts.memory_bytes += 3 * _bytes_of(inputs[-1])
        else:
            self.counts.memory_bytes += sum(map(_bytes_of, inputs + outputs))

    def _add_flops(self, kind: str, flops: float) -> None:
        self.counts.flops[kind] += flops
        if torch._C._current_graph_task_id() < 0:
            self.counts.flops["forward"] += flops

    def _collective(self, op: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Count what this rank receives, and let the fake group exchange nothing."""
        boxed = next(each for each in args if isinstance(each, torch.ScriptObject))
        ranks = tuple(dist.get_process_group_ranks(dist.ProcessGroup.unbox(boxed)))
        largest = max((each.nbytes for each in _tensors(args)), default=0)
        if largest <= _SMALL_ELEMENTS:
            return op(*args, **kwargs)
        if "allreduce" in name:
            largest *= 2
        kind = "all-to-all" if "alltoall" in name else "ring"
        self.counts.received[kind, ranks] += largest * (len(ranks) - 1) // len(ranks)
        result = op(*tree_map_only(Tensor, lambda each: each.new_empty(0), args), **kwargs)
        return (args[0], result[1]) if isinstance(result, tuple) else result


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _keeps_its_values(tensor: Tensor) -> bool:
    return tensor.numel() <= _SMALL_ELEMENTS and not tensor.is_floating_point()


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return type(value), value


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _bytes_of(tensor: Tensor) -> int:
    """Return the bytes that a kernel reads of a tensor, which may repeat them by broadcasting."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def _attention_flops(inputs: list[Tensor]) -> float:
    """Count causal attention's two products, given the queries first and the bounds among them."""
    queries, keys = (each.diff().tolist() for each in inputs if each.dtype == torch.int32)
    pairs = sum(rows * (columns - rows / 2) for rows, columns in zip(queries, keys, strict=True))
    return 4 * inputs[0][0].numel() * pairs


class _FusedNorm(torch.autograd.Function):
    """Keeps and moves what a GPU's RMS norm does. A CPU has no such kernel."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        scales = inputs.new_empty(inputs.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(inputs, weight, scales)
        return inputs * weight

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        inputs, weight, _ = ctx.saved_tensors
        return gradient * inputs, torch.empty_like(weight)


def _fused_norm(layer: Any, inputs: Tensor) -> Tensor:
    return _FusedNorm.apply(inputs, layer.weight)


class FakeGpu(Device):
    """A device that takes a GPU's branches, with fake tensors for its memory."""

    def __init__(self, memory_bytes: int) -> None:
        super().__init__()
        self.is_gpu = True
        self.torch = torch.device("cpu")
        self._memory_bytes = memory_bytes

    @property
    def memory_bytes(self) -> int:
        return self._memory_bytes

    def same_bits(self, wanted: bool) -> Any:
        """Leave torch's deterministic mode off. It would fill each new tensor, pages and all."""
        return nullcontext()

    def has_flash(self, dtype: torch.dtype, head_size: int) -> bool:
        return True

    def tune(self, module: torch.nn.Module) -> None:
        for layer in filter(kernels.is_plain_rms_norm, module.modules()):
            layer.forward = partial(_fused_norm, layer)

    def device_copy(self, host: Tensor, reuse: Tensor | None) -> Tensor:
        return host.clone() if reuse is None else reuse.copy_(host)
