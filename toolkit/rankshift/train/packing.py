"""A micro-batch as one sequence: each prompt once, followed by its completions.

A completion attends to its prompt and to itself. Both ways of doing that here take memory in
proportion to the tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rankshift.device.kernels import flash
from rankshift.models.module import Model
from rankshift.models.sharing import Attention, attend
from rankshift.samples.sequence import IDS
from rankshift.train.batching import Piece

# Past this, a completion's mask would outweigh its activations.
MOST_MASKED_TOKENS = 1024
# When the copies of the prompts' keys outnumber the tokens by more, they are not kept.
MOST_KEYS_A_TOKEN = 2


class Lengths(NamedTuple):
    prompt: int
    completions: list[int]
    """Their lengths without the last token, which predicts nothing. No length is 0."""


@dataclass
class Packing:
    ids: list[int]
    positions: list[int]
    experts: list[bytes]
    predictors: list[int]
    """For each sampled token, the place of the token that comes before it."""
    targets: np.ndarray
    """The sampled tokens."""
    attention: Attention
    prompts: list[tuple[int, Piece]] = field(default_factory=list)
    """Each piece, with the place at which it starts."""

    @classmethod
    def of(cls, model: Model, pieces: Sequence[Piece]) -> "Packing":
        lengths = []
        targets = []
        for piece in pieces:
            completions = [len(each) - 1 for each in piece.sequences if len(each) > 1]
            lengths.append(Lengths(len(piece.prompt_ids), completions))
            targets += [each.of_trained(IDS) for each in piece.sequences]
        attention = _Flash(model, lengths) if model.has_flash else _InBlocks(model, lengths)
        packing = cls([], [], [], [], np.concatenate(targets), attention)
        for piece in pieces:
            packing._add(piece)
        return packing

    def _add(self, piece: Piece) -> None:
        prompt = len(piece.prompt_ids)
        self.prompts.append((len(self.ids), piece))
        self.ids += piece.prompt_ids.tolist()
        self.positions += range(prompt)
        # The samples may have come from several passes over the prompt. One speaks for all.
        self.experts += [b""] * (prompt - 1) + piece.sequences[0][:1].experts
        prompt_end = len(self.ids) - 1
        for sequence in piece.sequences:
            inputs = sequence.ids[:-1].tolist()
            before = np.append(prompt_end, np.arange(len(self.ids), len(self.ids) + len(inputs)))
            self.predictors += before[sequence.trained].tolist()
            self.ids += inputs
            self.experts += sequence.experts[1:]
            self.positions += range(prompt, prompt + len(inputs))


class _Flash:
    """Attends in one flash call. Each completion gets a copy of its prompt's keys and values."""

    def __init__(self, model: Model, lengths: list[Lengths]) -> None:
        query_sizes = []
        key_places = []
        start = 0
        for prompt, completions in lengths:
            of_prompt = np.arange(start, start + prompt)
            start += prompt
            query_sizes += [prompt, *completions]
            key_places.append(of_prompt)
            for size in completions:
                key_places.append(np.concatenate([of_prompt, np.arange(start, start + size)]))
                start += size
        key_sizes = [len(places) for places in key_places]
        self._sources = model.tensor(np.concatenate(key_places))
        self._starts = [
            model.tensor([0, *accumulate(query_sizes)], torch.int32),
            model.tensor([0, *accumulate(key_sizes)], torch.int32),
        ]
        self._longest = [max(query_sizes), max(key_sizes)]

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        if torch.is_grad_enabled() and len(self._sources) > MOST_KEYS_A_TOKEN * len(query):
            return checkpoint(self._attend, query, key, value, scale, use_reentrant=False)
        return self._attend(query, key, value, scale)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keys, values = (tensor.index_select(0, self._sources) for tensor in (key, value))
        return flash(query, keys, values, *self._starts, *self._longest, scale=scale)


class _InBlocks:
    """Attends on a CPU or in fp32: a call for each prompt, and each block of its completions."""

    def __init__(self, model: Model, lengths: list[Lengths]) -> None:
        self._sizes: list[int] = []
        self._is_prompt: list[bool] = []
        self._masks: list[Tensor | None] = []
        for prompt, completions in lengths:
            self._add(prompt, is_prompt=True)
            blocks: list[list[int]] = [[]]
            for number, size in enumerate(completions):
                if len(blocks[-1]) + size > model.device.attention_block_tokens:
                    blocks.append([])
                blocks[-1] += [number] * size
            for block in filter(None, blocks):
                is_short = len(block) <= MOST_MASKED_TOKENS
                self._add(len(block), mask=_mask(model, prompt, block) if is_short else None)

    def _add(self, size: int, is_prompt: bool = False, mask: Tensor | None = None) -> None:
        self._sizes.append(size)
        self._is_prompt.append(is_prompt)
        self._masks.append(mask)

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        runs = zip(*(tensor.split(self._sizes) for tensor in (query, key, value)), strict=True)
        outputs = []
        for is_prompt, mask, own in zip(self._is_prompt, self._masks, runs, strict=True):
            if is_prompt:
                prompt = own
                outputs.append(attend(own[0], own[1], own[2], scale))
                continue
            keys = torch.cat([prompt[1], own[1]])
            values = torch.cat([prompt[2], own[2]])
            # A long completion is alone in its block. With the prompt's queries it needs no mask.
            queries = torch.cat([prompt[0], own[0]]) if mask is None else own[0]
            outputs.append(attend(queries, keys, values, scale, mask)[-len(own[0]) :])
        return torch.cat(outputs)


def _mask(model: Model, prompt: int, block: list[int]) -> Tensor:
    owner = model.tensor(block)
    visible = F.pad((owner[:, None] == owner).tril(), (prompt, 0), value=True)
    return torch.where(visible, 0, -torch.inf).to(model.module.dtype)
