"""How much better each sample did than its group."""

import math
from collections.abc import Sequence


def mean_and_std(values: Sequence[float]) -> tuple[float, float]:
    """With Bessel's correction. One value has a deviation of 0."""
    mean = math.fsum(values) / len(values)
    return mean, math.sqrt(math.fsum((v - mean) ** 2 for v in values) / max(1, len(values) - 1))


def advantages(rewards: Sequence[float | None]) -> list[float]:
    """An unscored sample has none, and leaves its group's baseline alone."""
    scored = [reward for reward in rewards if reward is not None]
    if len(set(scored)) < 2:
        return [0.0] * len(rewards)
    mean, std = mean_and_std(scored)
    return [0.0 if reward is None else (reward - mean) / (std + 1e-4) for reward in rewards]
