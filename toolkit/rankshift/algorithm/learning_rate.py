"""The learning rate of each step. It follows from the step alone, so a resume cannot shift it."""

import math

from rankshift.config import Config


def learning_rate(config: Config, step: int) -> float:
    """As transformers has it: from 0 up over the warm-up, and then down to 0."""
    train, until = config.train, config.decay_until
    if step < train.warmup_steps:
        return train.learning_rate * step / train.warmup_steps
    if until is None:
        return train.learning_rate
    done = min(1.0, (step - train.warmup_steps) / max(1, until - train.warmup_steps))
    left = 1 - done if train.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    return train.learning_rate * left
