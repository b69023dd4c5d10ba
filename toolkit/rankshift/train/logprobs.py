"""The log-probability of each sampled token of a micro-batch, with its gradient."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rankshift.models.module import Model
from rankshift.train.batching import Piece
from rankshift.train.packing import Packing


def completion_logprobs(model: Model, pieces: Sequence[Piece], temperature: float) -> Tensor:
    """One value for each token, in the order of the pieces and of their samples."""
    if not model.shares_prompts:
        return torch.cat([_plain(model, piece, temperature) for piece in pieces])
    packing = Packing(model, pieces)
    ids, positions = model.tensor(packing.ids), model.tensor(packing.positions)
    hidden = model.hidden_states(ids, positions, packing.attention)
    hidden = hidden.index_select(0, model.tensor(packing.predictors))
    with _head_as(model, partial(_pick_in_chunks, model, model.head.forward, temperature)):
        return model.head(hidden, _targets(model, pieces))


def _targets(model: Model, pieces: Sequence[Piece]) -> Tensor:
    return model.tensor([t for piece in pieces for s in piece.samples for t in s.own(s.ids)])


@contextmanager
def _head_as(model: Model, forward: Callable[..., Tensor]) -> Iterator[None]:
    """All chunks go into one call of the head, since ZeRO-3's ranks must make the same calls."""
    plain, model.head.forward = model.head.forward, forward
    try:
        yield
    finally:
        model.head.forward = plain


def _pick_in_chunks(
    model: Model,
    head: Callable[[Tensor], Tensor],
    temperature: float,
    hidden: Tensor,
    targets: Tensor,
) -> Tensor:
    def through_head(states: Tensor, ids: Tensor) -> Tensor:
        return _Pick.apply(head(states), ids, temperature)

    # Only the last chunk's logits are kept. The others are computed again in the backward pass.
    rows = max(1, model.device.logits_per_chunk // model.head.out_features)
    *earlier, last = zip(hidden.split(rows), targets.split(rows), strict=True)
    again = partial(checkpoint, through_head, use_reentrant=False)
    return torch.cat([*(again(*chunk) for chunk in earlier), through_head(*last)])


class _Pick(torch.autograd.Function):
    """`log_softmax` and `gather` in a single buffer the size of the logits, not in four."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, ids: torch.Tensor, temperature: float) -> Any:
        logprobs = logits.float()
        if temperature != 1:
            logprobs /= temperature
        torch.log_softmax(logprobs, dim=1, out=logprobs)
        ctx.save_for_backward(logprobs, ids)
        ctx.temperature = temperature
        return logprobs.gather(1, ids[:, None]).squeeze(1)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        logprobs, ids = ctx.saved_tensors
        scaled = gradient[:, None] / ctx.temperature
        return logprobs.exp_().mul_(-scaled).scatter_add_(1, ids[:, None], scaled), None, None


def _plain(model: Model, piece: Piece, temperature: float) -> Tensor:
    """A row for each sample. Padding on the right needs no mask in a causal model."""
    samples, targets = piece.samples, _targets(model, [piece])
    longest = max(len(sample.ids) for sample in samples)
    ids = model.tensor([piece.prompt_ids + s.ids + [0] * (longest - len(s.ids)) for s in samples])
    places = [s.own([n * longest + at for at in range(len(s.ids))]) for n, s in enumerate(samples)]
    predictors = model.tensor([place for of_sample in places for place in of_sample])

    def select(values: Tensor) -> Tensor:
        return values[:, -longest:].flatten(0, 1).index_select(0, predictors)

    run = partial(model.module, input_ids=ids[:, :-1], use_cache=False, logits_to_keep=longest)
    if not model.head_gives_logits:
        return _Pick.apply(select(run().logits), targets, temperature)
    pick = partial(_pick_in_chunks, model, model.head.forward, temperature)
    with _head_as(model, lambda hidden: pick(select(hidden), targets)):
        return run().logits
