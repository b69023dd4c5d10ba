"""Subgroups: fixed slices of the flat parameters, each with its fp32 master and AdamW moments.

The slices depend on the parameter count alone, never on the number of ranks or their roles. So a
resize moves none of this state, and a checkpoint loads on any number of ranks.
"""

from dataclasses import dataclass

import torch
from torch.optim.adamw import adamw

from rankshift.config import SUBGROUP_ALIGNMENT
from rankshift.offload import memory

BETAS, EPS = (0.9, 0.999), 1e-8


@dataclass(frozen=True)
class Subgroup:
    index: int
    span: slice
    owner: int

    @property
    def size(self) -> int:
        return self.span.stop - self.span.start


def auto_size(elements: int) -> int:
    """Small enough to share out evenly and to stage, and large enough to travel at full speed."""
    return min(max(1 << (elements // 64).bit_length(), 2**20), 2**24)


def deal(elements: int, size: int, owners: int) -> list[Subgroup]:
    """Cut `elements` into subgroups and deal them out in turn."""
    return [
        Subgroup(index, slice(start, min(start + size, elements)), index % owners)
        for index, start in enumerate(range(0, elements, size))
    ]


@dataclass(frozen=True)
class SubgroupState:
    master: torch.Tensor
    exp_avg: torch.Tensor
    exp_avg_sq: torch.Tensor
    gradient: torch.Tensor

    def squared_norm(self) -> float:
        # A long fp32 sum loses digits, and an fp64 pass over everything is slow.
        blocks = torch.linalg.vector_norm(self.gradient.view(-1, SUBGROUP_ALIGNMENT), dim=1)
        return blocks.double().square().sum().item()

    def update(self, step: int, learning_rate: float, weight_decay: float, shrink: float) -> None:
        """Apply AdamW's update number `step` (from 0) to the gradient divided by `shrink`."""
        adamw(
            [self.master],
            [self.gradient],
            [self.exp_avg],
            [self.exp_avg_sq],
            [],
            [torch.tensor(float(step))],
            fused=True,
            grad_scale=None if shrink == 1 else torch.tensor(shrink),
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=learning_rate,
            weight_decay=weight_decay,
            eps=EPS,
            maximize=False,
        )


class Arena:
    """One owner's subgroups, in a single block of host memory."""

    def __init__(self, subgroups: list[Subgroup], owner: int) -> None:
        self.subgroups = [subgroup for subgroup in subgroups if subgroup.owner == owner]
        sizes = [4 * subgroup.size for subgroup in self.subgroups]
        self.memory = memory.allocate(sum(sizes))
        blocks = self.memory.split(sizes) if sizes else ()
        self._states = {
            subgroup.index: SubgroupState(*block.chunk(4))
            for subgroup, block in zip(self.subgroups, blocks, strict=True)
        }

    def __getitem__(self, subgroup: Subgroup) -> SubgroupState:
        return self._states[subgroup.index]
