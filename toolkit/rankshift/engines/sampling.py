"""Draws tokens so that each sample's choices depend on its own seed and nothing else."""

from collections.abc import Sequence

import numpy as np
import torch

from rankshift.device import upload
from rankshift.samples.task import SamplingParams

_BLOCK = 256


def draw(
    logits: torch.Tensor,
    params: SamplingParams,
    generators: Sequence[np.random.Generator],
    never: Sequence[int] = (),
) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw a token for each row of `logits`, with its log-probability at the temperature.

    The largest of `probability / exponential noise` is an exact draw, and unlike a search in a
    running sum it seldom moves when a batch's shape changes the last digit of a logit. Drawing a
    block of the vocabulary first, and then a token in it, needs hundreds of random numbers for
    each row and not one for every token. `logits` is overwritten. Nothing here waits for the
    device. The ids in `never` are left out as top-k leaves others out, and so change no
    log-probability.
    """
    chances = logits.float().contiguous()
    if not params.temperature:
        logprobs = chances.log_softmax(dim=1)
        for token in never:
            chances[:, token] = -torch.inf
        best = chances.argmax(dim=1, keepdim=True)
        return best.ravel(), logprobs.gather(1, best).ravel()
    if params.temperature != 1:
        chances /= params.temperature
    torch.softmax(chances, dim=1, out=chances)
    for token in never:
        chances[:, token] = 0
    if params.is_truncated:
        chances.mul_(chances >= _least_kept(chances, params))
    vocabulary = chances.shape[1]
    device = chances.device
    whole, rest = chances.tensor_split([vocabulary - vocabulary % _BLOCK], dim=1)
    blocks = torch.cat([whole.unflatten(1, (-1, _BLOCK)).sum(dim=2), rest.sum(1, keepdim=True)], 1)
    size = blocks.shape[1] + _BLOCK
    drawn = np.stack([each.standard_exponential(size) for each in generators])
    noise = upload(drawn, torch.float64, device).clamp_(min=1e-30)

    block = (blocks / noise[:, _BLOCK:]).argmax(dim=1, keepdim=True)
    ids = block * _BLOCK + torch.arange(_BLOCK, device=device)
    candidates = chances.gather(1, ids.clamp(max=vocabulary - 1)) * (ids < vocabulary)
    chosen = (candidates / noise[:, :_BLOCK]).argmax(dim=1, keepdim=True)
    return ids.gather(1, chosen).ravel(), candidates.gather(1, chosen).log().ravel()


def _least_kept(chances: torch.Tensor, params: SamplingParams) -> torch.Tensor:
    """Return the smallest probability that each row keeps.

    As in transformers and vLLM, top-p is taken of what top-k leaves.
    """
    vocabulary = chances.shape[1]
    top = chances.topk(min(params.top_k or vocabulary, vocabulary), dim=1).values
    if params.top_p == 1:
        return top[:, -1:]
    sums = top.cumsum(dim=1)
    last_kept = (sums[:, :-1] < params.top_p * sums[:, -1:]).sum(dim=1, keepdim=True)
    return top.gather(1, last_kept)
