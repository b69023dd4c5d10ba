"""Ulysses, or sequence parallelism: several ranks compute one long micro-batch between them.

Each has a stretch of the tokens. For attention they trade those for all tokens of a few heads.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from rankshift.models.module import Model
from rankshift.train.batching import Piece
from rankshift.train.logprobs import LogprobOptions, packed_logprobs
from rankshift.train.packing import Packing


def split_logprobs(
    model: Model, pieces: Sequence[Piece], options: LogprobOptions, group: dist.ProcessGroup
) -> Tensor:
    """Return all log-probabilities on each rank. Their gradient reaches only its own tokens."""
    whole = Packing.of(model, pieces)
    length = math.ceil(len(whole.ids) / group.size())
    start = group.rank() * length

    def own(values: list[Any], padding: Any) -> list[Any]:
        stretch = values[start : start + length]
        return stretch + [padding] * (length - len(stretch))

    predictors = np.array(whole.predictors)
    rows = np.flatnonzero((start <= predictors) & (predictors < start + length))
    part = Packing(
        ids=own(whole.ids, 0),
        positions=own(whole.positions, 0),
        experts=own(whole.experts, b""),
        predictors=(predictors[rows] - start).tolist(),
        targets=whole.targets[rows],
        attention=partial(_attend_by_heads, whole, group),
    )
    found = packed_logprobs(model, part, options)
    return _Join.apply(found, model.tensor(rows), len(predictors), group)


def _attend_by_heads(
    whole: Packing,
    group: dist.ProcessGroup,
    layer: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
) -> Tensor:
    ranks = group.size()
    length = len(query)
    tokens = len(whole.ids)
    # Where the ranks do not divide the key heads, several get a copy of the same one.
    copies = math.lcm(key.shape[1], ranks) // key.shape[1]
    key, value = (
        each[:, :, None].expand(-1, -1, copies, -1).flatten(1, 2) for each in (key, value)
    )
    by_rank = [each.unflatten(1, (ranks, -1)).transpose(0, 1) for each in (query, key, value)]
    received = _AllToAll.apply(torch.cat(by_rank, dim=2), group).flatten(0, 1)[:tokens]
    query, key, value = received.split([each.shape[2] for each in by_rank], dim=1)
    output = whole.attention(layer, query, key, value, scale)
    output = F.pad(output, (0, 0, 0, 0, 0, ranks * length - tokens))
    return (
        _AllToAll.apply(output.unflatten(0, (ranks, length)), group).transpose(0, 1).flatten(1, 2)
    )


class _AllToAll(torch.autograd.Function):
    """Row `n` goes to rank `n`, and what comes from rank `n` takes its place."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        values = values.contiguous()
        received = torch.empty_like(values)
        dist.all_to_all_single(received, values, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


class _Join(torch.autograd.Function):
    """Gives every rank the rows of all. Each row comes from one rank, so the sum is exact."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, rows: Tensor, count: int, group: Any) -> Tensor:
        ctx.rows = rows
        joined = own.new_zeros(count, own.shape[1]).index_copy_(0, rows, own)
        dist.all_reduce(joined, group=group)
        return joined

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient.index_select(0, ctx.rows), None, None, None
