"""How much better each sample did than its group."""

import math
from collections.abc import Sequence


def mean_and_std(values: Sequence[float]) -> tuple[float, float]:
    """With Bessel's correction. One value has a deviation of 0."""
    mean = math.fsum(values) / len(values)
    return mean, math.sqrt(math.fsum((v - mean) ** 2 for v in values) / max(1, len(values) - 1))


def has_variance(rewards: Sequence[float | None]) -> bool:
    return len(set(rewards) - {None}) > 1


def advantages(rewards: Sequence[float | None], kind: str = "normalized") -> list[float]:
    """An unscored sample has none, and leaves its group's baseline alone."""
    if not has_variance(rewards):
        return [0.0] * len(rewards)
    mean, std = mean_and_std(scored := [reward for reward in rewards if reward is not None])
    # A reward less the mean of the n - 1 others is n / (n - 1) times its distance from all n.
    scale = {"normalized": std + 1e-4, "centered": 1, "leave_one_out": 1 - 1 / len(scored)}[kind]
    return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]
