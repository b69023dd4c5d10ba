"""The sum of a step's gradients, of which each rank of a shard group keeps an equal part.

A micro-batch's gradient travels to its holders as it is, in the weights' dtype, and meets others
only there. So the exact sum adds no two floats, and has the bits of a rank that trains alone.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F

from rankshift.comm.shard_group import ShardGroup
from rankshift.models.module import Model
from rankshift.train.gradients import GradientSum
from rankshift.train.recompute import layers_of


class _Block(NamedTuple):
    """Gradients that travel together: a layer's, or that of one parameter outside the layers."""

    span: slice
    """Where they lie in this rank's part of the sum."""
    terms: torch.Tensor
    """A row for each rank of the group, by its node and its place there."""


class ShardedSum(GradientSum):
    """One block travels while the next is computed. All ranks meet the blocks in one order."""

    def __init__(
        self, model: Model, shards: ShardGroup, max_terms: int | None, on_host: float
    ) -> None:
        super().__init__(model.layout.of_a_shard(shards.size), model.device, max_terms, on_host)
        self._whole = model.layout
        self._shards = shards
        self._spans = self._block_spans(model)
        # A node's sum is wider than a gradient, and pays only if it stands for enough of them.
        saves_bytes = shards.per_node * model.module.dtype.itemsize > self.dtype.itemsize
        self._nodes = shards.size // shards.per_node if saves_bytes else 1
        self._filling: _Block | None = None
        self._travelling: list[Iterator[bool]] = []

    def _block_spans(self, model: Model) -> dict[str, slice]:
        """Give each parameter's name the span of its block."""
        layer_of: dict[int, object] = {}
        for layer in layers_of(model):
            layer_of |= {id(parameter): layer for parameter in layer.parameters()}
        places = self._layout.places
        spans: dict[str, slice] = {}
        for _, block in groupby(
            places, lambda name: layer_of.get(id(model.parameters[name]), name)
        ):
            names = list(block)
            span = slice(places[names[0]][0].start, places[names[-1]][0].stop)
            spans |= dict.fromkeys(names, span)
        return spans

    def add(self, name: str, gradient: torch.Tensor) -> None:
        self._watch(name, gradient)
        span = self._spans[name]
        if self._filling and self._filling.span != span:
            self._send()
        ranks = self._shards.size
        if self._filling is None:
            # A parameter that this micro-batch does not use leaves zeros.
            shape = (ranks // self._nodes, self._nodes, span.stop - span.start)
            self._filling = _Block(span, gradient.new_zeros(shape))
        own = self._layout.places[name][0]
        size = own.stop - own.start
        values = gradient.reshape(-1)
        if len(values) < ranks * size:
            values = F.pad(values, (0, ranks * size - len(values)))
        columns = self._filling.terms[..., own.start - span.start : own.stop - span.start]
        columns.transpose(0, 1).copy_(values.view(self._nodes, -1, size))

    def finish(self) -> None:
        self._send()
        while self._travelling:
            self._move_on()
        super().finish()

    def take(self, span: slice) -> torch.Tensor:
        parts = [torch.empty(0, dtype=self.dtype, device=self._device.torch)]
        for name, member, part, offset in self._whole.shards(span, self._shards.size):
            if member == self._shards.index:
                start = self._layout.places[name][0].start + offset
                parts.append(super().take(slice(start, start + part.stop - part.start)))
        return torch.cat(parts)

    def _send(self) -> None:
        """Start the block that has been filled on its way, once the earlier ones have moved on."""
        self._move_on()
        if self._filling:
            journey = self._journey(*self._filling)
            self._filling = None
            next(journey)
            self._travelling.append(journey)

    def _move_on(self) -> None:
        self._travelling = [journey for journey in self._travelling if next(journey, False)]

    def _journey(self, span: slice, terms: torch.Tensor) -> Iterator[bool]:
        """Bring a block into the sum. It yields whenever an exchange is under way."""
        shards = self._shards
        groups = [shards.group] if self._nodes == 1 else [shards.on_the_node, shards.across_nodes]
        for group in groups:
            if group is not groups[0]:
                terms = self.sum_of_rows(terms)
            terms = terms.view(group.size(), -1)
            received = torch.empty_like(terms)
            work = dist.all_to_all_single(received, terms, group=group, async_op=True)
            assert work
            yield True
            work.wait()
            # The work holds on to what it has sent.
            del work
            terms = received
            del received
        self.add_rows(span, terms)
