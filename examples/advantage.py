"""An advantage of your own: train.advantage=examples/advantage.py:above_median"""

from statistics import median


def above_median(rewards: list[float]) -> list[float]:
    """One outlier among a group's rewards cannot move the baseline."""
    middle = median(rewards)
    return [reward - middle for reward in rewards]
