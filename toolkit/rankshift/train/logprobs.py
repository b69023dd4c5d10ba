"""The log-probability of each sampled token of a micro-batch, with its gradient."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from rankshift.models.module import Model, attend
from rankshift.train.batching import Piece

LOGITS_PER_CHUNK = 2**25


def completion_logprobs(
    model: Model,
    pieces: Sequence[Piece],
    temperature: float,
    pick: Callable[..., Any] | None = None,
) -> torch.Tensor:
    """One value for each token, in the order of the pieces and of their samples.

    `pick` stands in for `pick_in_chunks`, with its first three arguments given.
    """
    if not model.shares_prompts:
        return torch.cat([_plain(model, piece, temperature) for piece in pieces])
    packing = _Packing(model, pieces)
    hidden = model.hidden_states(packing.ids, packing.positions, packing)
    hidden = hidden.index_select(0, model.tensor(packing.predictors))
    targets = model.tensor([t for piece in pieces for s in piece.samples for t in s.own(s.ids)])
    pick = pick or partial(pick_in_chunks, model.head, model.head.out_features, temperature)
    return pick(hidden, targets)


def pick_in_chunks(
    head: Callable[[torch.Tensor], torch.Tensor],
    vocabulary: int,
    temperature: float,
    hidden: torch.Tensor,
    targets: torch.Tensor,
) -> torch.Tensor:
    def through_head(states: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return _Pick.apply(head(states), ids, temperature)

    # Only the last chunk's logits are kept. The others are computed again in the backward pass.
    rows = max(1, LOGITS_PER_CHUNK // vocabulary)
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


def _plain(model: Model, piece: Piece, temperature: float) -> torch.Tensor:
    """A row for each sample. Padding on the right needs no mask in a causal model."""
    longest = max(len(sample.ids) for sample in piece.samples)
    ids = model.tensor(
        [piece.prompt_ids + s.ids + [0] * (longest - len(s.ids)) for s in piece.samples]
    )
    logits = model.module(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=longest).logits
    masks = (sample.tool_mask or [1] * len(sample.ids) for sample in piece.samples)
    is_real = model.tensor([mask + [0] * (longest - len(mask)) for mask in masks], torch.bool)
    return _Pick.apply(logits[:, -longest:][is_real], ids[:, -longest:][is_real], temperature)


class _Packing:
    """Each prompt once, followed by its completions, and the attention that keeps them apart."""

    def __init__(self, model: Model, pieces: Sequence[Piece]) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.predictors: list[int] = []
        """For each sampled token, the place of the token that comes before it."""
        # Runs of tokens that attend together: a prompt has no mask, and a block of completions has.
        self._sizes: list[int] = []
        self._masks: list[torch.Tensor | None] = []
        for piece in pieces:
            self._add(model, piece)

    def _add(self, model: Model, piece: Piece) -> None:
        prompt = len(piece.prompt_ids)
        self.ids += piece.prompt_ids
        self.positions += range(prompt)
        self._sizes.append(prompt)
        self._masks.append(None)
        prompt_end = len(self.ids) - 1
        blocks: list[list[int]] = [[]]
        for number, sample in enumerate(piece.samples):
            inputs = sample.ids[:-1]
            self.predictors += sample.own(
                [prompt_end, *range(len(self.ids), len(self.ids) + len(inputs))]
            )
            self.ids += inputs
            self.positions += range(prompt, prompt + len(inputs))
            if len(blocks[-1]) + len(inputs) > model.device.attention_block_tokens:
                blocks.append([])
            blocks[-1] += [number] * len(inputs)
        for block in filter(None, blocks):
            owner = model.tensor(block)
            visible = F.pad((owner[:, None] == owner).tril(), (prompt, 0), value=True)
            self._sizes.append(len(block))
            self._masks.append(torch.where(visible, 0, -torch.inf).to(model.module.dtype))

    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        runs = (tensor.split(self._sizes) for tensor in (query, key, value))
        outputs = []
        for mask, queries, keys, values in zip(self._masks, *runs, strict=True):
            if mask is None:
                prompt_keys, prompt_values = keys, values
            else:
                keys, values = torch.cat([prompt_keys, keys]), torch.cat([prompt_values, values])
            outputs.append(attend(queries, keys, values, scale, mask))
        return torch.cat(outputs)
