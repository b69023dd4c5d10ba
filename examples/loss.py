"""A loss of your own: train.loss=examples/loss.py:reinforce"""

from torch import Tensor


def reinforce(logprobs: Tensor, advantage: float) -> Tensor:
    """The plain policy gradient, without an importance ratio or clipping."""
    return -advantage * logprobs
