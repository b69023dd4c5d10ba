"""One micro-batch's loss, whichever backend has computed its log-probabilities."""

from collections.abc import Sequence

import torch

from rankshift.train import losses
from rankshift.train.batching import Piece
from rankshift.train.trainer import Totals


def loss_of(pieces: Sequence[Piece], logprobs: torch.Tensor) -> tuple[torch.Tensor, Totals]:
    samples = [pair for p in pieces for pair in zip(p.samples, p.advantages, strict=True)]
    sampled = logprobs.new_tensor([logprob for s, _ in samples for logprob in s.logprobs])
    advantages = logprobs.new_tensor([advantage for s, advantage in samples for _ in s.ids])
    loss = losses.dapo(logprobs, sampled, advantages)
    gaps = (logprobs.detach() - sampled).abs()
    return loss, Totals([loss.item()], [gaps.sum().item()], gaps.max().item(), len(gaps))
