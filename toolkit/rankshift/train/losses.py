"""Losses are sums over tokens. The update divides once, so no split of a step can change them."""

import torch

CLIP = 0.2


def dapo(logprobs: torch.Tensor, sampled: torch.Tensor, advantages: torch.Tensor) -> torch.Tensor:
    """The clipped policy-gradient loss. Each argument has a value for each completion token."""
    ratio = torch.exp(logprobs - sampled)
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).sum()
