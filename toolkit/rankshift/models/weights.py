"""A model's parameters as one flat tensor, which is how they are stored, updated and moved."""

import math
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from rankshift.config.job import SUBGROUP_ALIGNMENT

# Matrix kernels choose their path, and so their bits, by the alignment of their operands.
_PARAMETER_ALIGNMENT = 64
PRETRAINED = -1
"""The version of the weights that a KL term refers to, and that an adapter is added to."""


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


class Shard(NamedTuple):
    """The values of one parameter of which one rank of a shard group keeps the sum."""

    name: str
    member: int
    span: slice
    offset: int
    """Where they begin in the member's part of the parameter."""


class Layout:
    """Where each parameter lies in the flat tensor. Tied parameters appear once."""

    def __init__(self, parameters: Iterable[tuple[str, torch.Tensor]]) -> None:
        self.places: dict[str, tuple[slice, torch.Size]] = {}
        start = 0
        for name, parameter in parameters:
            self.places[name] = (slice(start, start + parameter.numel()), parameter.shape)
            start += _round_up(parameter.numel(), _PARAMETER_ALIGNMENT)
        self.elements = _round_up(start, SUBGROUP_ALIGNMENT)
        self._in_order = [(name, place) for name, (place, _) in self.places.items()]

    def of_a_shard(self, members: int) -> "Layout":
        """Return the layout of one member's part of each parameter. The last may be padding."""
        sizes = {
            name: math.ceil(shape.numel() / members) for name, (_, shape) in self.places.items()
        }
        return Layout((name, torch.empty(size, device="meta")) for name, size in sizes.items())

    def shards(self, span: slice, members: int) -> Iterator[Shard]:
        """Yield the shards inside a span, in order. Each parameter is cut into equal parts."""
        first = bisect_right(self._in_order, span.start, key=lambda each: each[1].stop)
        for name, place in self._in_order[first:]:
            if place.start >= span.stop:
                return
            size = math.ceil((place.stop - place.start) / members)
            start = max(place.start, span.start)
            end = min(place.stop, span.stop)
            while start < end:
                member, offset = divmod(start - place.start, size)
                stop = min(end, start - offset + size)
                yield Shard(name, member, slice(start, stop), offset)
                start = stop

    def views(self, flat: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        for name, (span, shape) in self.places.items():
            yield name, flat[span].view(shape)

    def describe(self) -> list[tuple[str, int, list[int]]]:
        """List each parameter's name, offset and shape."""
        return [(name, span.start, list(shape)) for name, (span, shape) in self.places.items()]


@dataclass(frozen=True)
class Weights:
    """One version of the parameters, in host memory."""

    version: int
    flat: torch.Tensor
    layout: Layout


def fingerprint(flat: torch.Tensor) -> int:
    """A checksum of a few thousand values from all over the weights."""
    odd_stride = (len(flat) // 4096) | 1
    # Memory that numpy has seen can never be resized, as that of a shard must be.
    values = flat[::odd_stride].to("cpu", torch.float32, copy=True)
    return zlib.crc32(values.numpy().tobytes())
