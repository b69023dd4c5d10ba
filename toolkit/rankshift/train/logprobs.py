"""The log-probability of each sampled token of a micro-batch, with its gradient."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rankshift.config import Config
from rankshift.device import upload
from rankshift.models.module import Model
from rankshift.models.vision import Seen
from rankshift.train.batching import Piece
from rankshift.train.packing import Packing


class LogprobOptions(NamedTuple):
    """What is taken from each token's logits."""

    temperature: float
    with_entropy: bool = False
    pooled: tuple[int, ...] = ()
    """Tokens that count as one, so that each gets the probability of all. It has no gradient."""

    @classmethod
    def of(cls, config: Config) -> "LogprobOptions":
        return cls(config.rollout.temperature, bool(config.train.entropy_coef))


def completion_logprobs(model: Model, pieces: Sequence[Piece], options: LogprobOptions) -> Tensor:
    """Return a row for each sampled token: its log-probability, and perhaps the entropy."""
    if not model.shares_prompts:
        return torch.cat([_padded(model, piece, options) for piece in pieces])
    return packed_logprobs(model, Packing.of(model, pieces), options)


def packed_logprobs(model: Model, packing: Packing, options: LogprobOptions) -> Tensor:
    ids = model.tensor(packing.ids)
    positions = model.tensor(packing.positions)
    model.routing.force(packing.experts, model.tensor)
    seen = [(start, _seen(model, piece)) for start, piece in packing.prompts]
    images = model.shown(seen, [packing.positions])
    hidden = model.hidden_states(ids, positions, packing.attention, **images)
    predictors = model.tensor(packing.predictors)
    model.routing.count(predictors)
    hidden = hidden.index_select(0, predictors)
    with _head_as(model, partial(_pick_in_chunks, model, model.head.forward, options)):
        return model.head(hidden, model.tensor(packing.targets))


def _seen(model: Model, piece: Piece) -> Seen | None:
    """Read a piece's images. Only a sequence that is alone in it may have some after the prompt."""
    if not piece.images:
        return None
    first, *others = piece.sequences
    ids = piece.prompt_ids if others else np.concatenate([piece.prompt_ids, first.ids[:-1]])
    return model.sees(ids, piece.images)


@contextmanager
def _head_as(model: Model, forward: Callable[..., Tensor]) -> Iterator[None]:
    """Replace the head's `forward` for a while.

    All chunks go into one call of the head, since ZeRO-3 gathers its weight for each call.
    """
    original = model.head.forward
    model.head.forward = forward
    try:
        yield
    finally:
        model.head.forward = original


def _pick_in_chunks(
    model: Model,
    head: Callable[[Tensor], Tensor],
    options: LogprobOptions,
    hidden: Tensor,
    targets: Tensor,
) -> Tensor:
    def through_head(states: Tensor, ids: Tensor) -> Tensor:
        return _Pick.apply(head(states), ids, options)

    # Only the last chunk's logits are kept. The others are computed again in the backward pass.
    rows = max(1, model.device.logits_per_chunk // model.head.out_features)
    *earlier, last = zip(hidden.split(rows), targets.split(rows), strict=True)
    found = [checkpoint(through_head, states, ids, use_reentrant=False) for states, ids in earlier]
    found.append(through_head(*last))
    return torch.cat(found)


class _Pick(torch.autograd.Function):
    """`log_softmax` and `gather` in a single buffer the size of the logits, not in four."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, ids: Tensor, options: LogprobOptions) -> Any:
        logprobs = logits.float()
        if options.temperature != 1:
            logprobs /= options.temperature
        torch.log_softmax(logprobs, dim=1, out=logprobs)
        found = logprobs.gather(1, ids[:, None])
        ctx.options = options
        if options.pooled:
            pooled = upload(list(options.pooled), torch.long, logits.device)
            together = logprobs.index_select(1, pooled).logsumexp(dim=1, keepdim=True)
            found = torch.where((ids[:, None] == pooled).any(dim=1, keepdim=True), together, found)
        if options.with_entropy:
            entropy = -logprobs.exp().mul_(logprobs).nansum(dim=1, keepdim=True)
            found = torch.cat([found, entropy], dim=1)
        ctx.save_for_backward(logprobs, ids, found)
        return found

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logprobs, ids, found = ctx.saved_tensors
        of_token = gradient[:, :1] / ctx.options.temperature
        weights = of_token
        if ctx.options.with_entropy:
            of_entropy = gradient[:, 1:] / ctx.options.temperature
            weights = logprobs.clamp(min=-1e4).add_(found[:, 1:]).mul_(of_entropy).add_(of_token)
        return logprobs.exp_().mul_(-weights).scatter_add_(1, ids[:, None], of_token), None, None


def _padded(model: Model, piece: Piece, options: LogprobOptions) -> Tensor:
    """Compute a piece on the padded path: one pass, or one for each of LongRoPE's rotations."""
    if not model.rope_switch:
        return _in_rows(model, piece, options, range(2**31))
    # Both passes are always made, since the ranks of a shard group must make the same calls.
    short = max(0, model.rope_switch + 1 - len(piece.prompt_ids))
    found = [
        _in_rows(model, piece, options, range(short)),
        _in_rows(model, piece, options, range(short, 2**31)),
    ]
    is_long = np.concatenate([np.flatnonzero(each.trained) >= short for each in piece.sequences])
    order = np.argsort(is_long, kind="stable").argsort()
    return torch.cat(found).index_select(0, model.tensor(order))


def _in_rows(model: Model, piece: Piece, options: LogprobOptions, wanted: range) -> Tensor:
    """Compute the log-probabilities at the `wanted` places, with a row for each sequence.

    Padding on the right needs no mask in a causal model.
    """
    sequences = piece.sequences
    prompt = piece.prompt_ids.tolist()
    places = []
    for row, sequence in enumerate(sequences):
        trained = np.flatnonzero(sequence.trained).tolist()
        places += [(row, at) for at in trained if at in wanted]
    longest = min(wanted.stop, max(map(len, sequences)))
    if not places:
        sequences = sequences[:1]
        prompt = prompt[:1]
        longest = 1
    own_ids = [sequence.ids.tolist() for sequence in sequences]
    ids = [prompt + (each + [0] * longest)[: longest - 1] for each in own_ids]
    experts = []
    for sequence in sequences:
        experts += [b""] * (len(prompt) - 1) + (sequence.experts + [b""] * longest)[:longest]
    model.routing.force(experts, model.tensor)
    targets = model.tensor([own_ids[row][at] for row, at in places])
    predictors = model.tensor([row * longest + at for row, at in places])

    def select(values: Tensor) -> Tensor:
        return values[:, -longest:].flatten(0, 1).index_select(0, predictors)

    def run() -> Tensor:
        images = model.shown_in_rows(_seen(model, piece), len(ids), len(ids[0]))
        output = model.module(
            input_ids=model.tensor(ids), use_cache=False, logits_to_keep=longest, **images
        )
        model.routing.count(predictors + (predictors // longest + 1) * (len(prompt) - 1))
        return output.logits

    if not model.head_gives_logits:
        return _Pick.apply(select(run()), targets, options)
    pick = partial(_pick_in_chunks, model, model.head.forward, options)
    with _head_as(model, lambda hidden: pick(select(hidden), targets)):
        return run()
