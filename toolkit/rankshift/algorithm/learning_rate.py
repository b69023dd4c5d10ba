"""The learning rate of each step. It follows from the step alone, so a resume cannot shift it."""

import math

from rankshift.config import Config


def learning_rate(config: Config, step: int) -> float:
    """As transformers has it: from 0 up over the warm-up, and then down to the least."""
    train, until, warmup = config.train, config.decay_until, config.warmup_steps
    if step < warmup:
        return train.learning_rate * step / warmup
    if until is None:
        return train.learning_rate
    done = min(1.0, (step - warmup) / max(1, until - warmup))
    left = 1 - done if train.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    return train.learning_rate * (left * (1 - train.min_rate_ratio) + train.min_rate_ratio)
