"""Subgroups: fixed slices of the flat parameters, each with its fp32 master and AdamW moments.

The slices depend on the parameter count alone, never on the number of ranks or their roles. So a
resize moves none of this state, and a checkpoint loads on any number of ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

MOMENTS = ("exp_avg", "exp_avg_sq")
# Subgroups on their way between ranks at once, which bounds the memory that a transfer stages.
IN_FLIGHT = 3


@dataclass(frozen=True)
class Subgroup:
    index: int
    span: slice
    owner: int

    @property
    def size(self) -> int:
        return self.span.stop - self.span.start


def auto_size(elements: int) -> int:
    """Choose the size of the subgroups.

    It is small enough to share out evenly and to stage, and large enough to travel at full speed.
    """
    power_of_two = 1 << (elements // 64).bit_length()
    return min(max(power_of_two, 2**20), 2**24)


def deal(elements: int, size: int, owners: int) -> list[Subgroup]:
    """Cut `elements` into subgroups and deal them out in turn."""
    return [
        Subgroup(index, slice(start, min(start + size, elements)), index % owners)
        for index, start in enumerate(range(0, elements, size))
    ]


def cut(flat: torch.Tensor, size: int) -> Sequence[torch.Tensor]:
    return (flat,) if len(flat) <= size else flat.split(size)


@dataclass(slots=True, eq=False)
class SubgroupState:
    index: int
    master: torch.Tensor
    exp_avg: torch.Tensor
    exp_avg_sq: torch.Tensor
    on_gpu: bool = False
    """Whether its next update happens on the GPU."""
    resident: Sequence[torch.Tensor] | None = None
    """The three tensors in GPU memory. While they are there, the host's are out of date."""

    @property
    def host(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.master, self.exp_avg, self.exp_avg_sq

    @property
    def size(self) -> int:
        return self.master.numel()


def states_of(whole: Sequence[torch.Tensor], size: int, first_index: int) -> list[SubgroupState]:
    """Cut one flat master and its two moments into subgroups."""
    parts = zip(*(cut(tensor, size) for tensor in whole), strict=True)
    return [SubgroupState(index, *part) for index, part in enumerate(parts, first_index)]
