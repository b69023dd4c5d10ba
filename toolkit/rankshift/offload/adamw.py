"""The arithmetic of the update: torch's fused AdamW, wherever the tensors lie.

It ships compiled with torch, and releases the GIL.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch


class Settings(NamedTuple):
    step: int
    """This update's number, from 1."""
    learning_rate: float
    weight_decay: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    shrink: float = 1.0
    """The gradient is divided by this, in place."""

    @classmethod
    def of(cls, group: Mapping[str, Any], step: int, shrink: float = 1.0) -> "Settings":
        """Read the settings from one of a torch optimizer's parameter groups."""
        betas = (float(group["betas"][0]), float(group["betas"][1]))
        return cls(step, float(group["lr"]), group["weight_decay"], betas, group["eps"], shrink)


def update(
    states: Sequence[Sequence[torch.Tensor]], gradients: Sequence[torch.Tensor], settings: Settings
) -> None:
    """Take one AdamW step in place.

    Each state is a master and its two moments. All tensors are flat fp32, on one device.
    """

    def scalar(value: float) -> torch.Tensor:
        return torch.full((), value, dtype=torch.float32, device=gradients[0].device)

    masters, first_moments, second_moments = map(list, zip(*states, strict=True))
    torch._fused_adamw_(
        masters,
        list(gradients),
        first_moments,
        second_moments,
        [],
        [scalar(settings.step)] * len(masters),
        lr=settings.learning_rate,
        beta1=settings.betas[0],
        beta2=settings.betas[1],
        weight_decay=settings.weight_decay,
        eps=settings.eps,
        amsgrad=False,
        maximize=False,
        grad_scale=None if settings.shrink == 1 else scalar(settings.shrink),
    )
