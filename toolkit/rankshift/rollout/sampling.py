"""Draws tokens so that each sample's choices depend on its own seed and nothing else."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

_BLOCK = 256


def draw(
    logits: torch.Tensor, temperature: float, generators: Sequence[np.random.Generator]
) -> tuple[list[int], list[float]]:
    """A token for each row of `logits`, and its log-probability at `temperature`.

    The largest of `probability / exponential noise` is an exact draw, and unlike a search in a
    running sum it seldom moves when a batch's shape changes the last digit of a logit. Drawing a
    block of the vocabulary first, and then a token in it, needs hundreds of random numbers for
    each row and not one for every token.
    """
    rows, vocabulary = logits.shape
    blocks = math.ceil(vocabulary / _BLOCK)
    scaled = logits.float() if temperature == 1 else logits.float() / temperature
    weights = F.pad(scaled.softmax(dim=1), (0, blocks * _BLOCK - vocabulary)).view(rows, blocks, -1)
    noise = np.stack([generator.standard_exponential(blocks + _BLOCK) for generator in generators])
    block_noise, token_noise = (
        torch.from_numpy(noise).to(logits.device).clamp_(min=1e-30).split([blocks, _BLOCK], dim=1)
    )
    row = torch.arange(rows, device=logits.device)
    block = (weights.sum(dim=2) / block_noise).argmax(dim=1)
    candidates = weights[row, block]
    within = (candidates / token_noise).argmax(dim=1)
    return (block * _BLOCK + within).tolist(), candidates[row, within].log().tolist()
