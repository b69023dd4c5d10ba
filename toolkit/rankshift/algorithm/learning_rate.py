"""The learning rate of each step. It follows from the step alone, so a resume cannot shift it."""

import math

from rankshift.config import Config


def learning_rate(config: Config, step: int) -> float:
    """Return a step's rate, as transformers does: up from 0 in the warm-up, then decaying."""
    train = config.train
    until = config.decay_until
    warmup = config.warmup_steps
    if step < warmup:
        return train.learning_rate * step / warmup
    if until is None:
        return train.learning_rate
    done = min(1.0, (step - warmup) / max(1, until - warmup))
    cosine = (1 + math.cos(math.pi * done)) / 2
    left = 1 - done if train.decay == "linear" else cosine
    return train.learning_rate * (left * (1 - train.min_rate_ratio) + train.min_rate_ratio)
