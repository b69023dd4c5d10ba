"""Losses of one sample. The update divides once, so no split of a step can change them.

A loss names the keywords that it needs, and returns a value for each token, or their sum. The
user's own is written in the same way: see docs/extending.md.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

RATIOS: dict[str, Callable[[Tensor], Tensor]] = {
    "token": torch.exp,
    "mean": lambda log_ratios: log_ratios.mean().exp().expand_as(log_ratios),
    "product": lambda log_ratios: log_ratios.sum().exp(),
}


def clipped(
    ratio: Tensor, advantage: Any, clip_low: float, clip_high: float, dual_clip: float | None
) -> Tensor:
    """PPO's loss: a ratio that has moved far enough its advantage's way gets no gradient."""
    loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_low, 1 + clip_high) * advantage)
    # Only a negative advantage makes a positive loss.
    return loss.clamp(max=dual_clip * abs(advantage)) if dual_clip else loss


def cispo(
    logprobs: Tensor, ratio: Tensor, advantage: Any, clip_low: float, clip_high: float
) -> Tensor:
    """CISPO's loss: the ratio is only a weight, so a clipped token keeps its gradient."""
    return -ratio.detach().clamp(1 - clip_low, 1 + clip_high) * advantage * logprobs


def sft(logprobs: Tensor) -> Tensor:
    """Cross-entropy, for tokens that the data has given."""
    return -logprobs


def kl(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """Schulman's estimate k3 of the KL divergence, which is never negative."""
    gap = ref_logprobs - logprobs
    return gap.exp() - gap - 1
