"""Decoding on the padded path, where each sample has its own copy of the prompt."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from rankshift.device.graphs import Step
from rankshift.engines.decoding import Row, with_routes
from rankshift.engines.engine import Key, Request
from rankshift.models.module import Model
from rankshift.models.vision import Seen


@dataclass
class _Group:
    ids: torch.Tensor
    seen: Seen | None
    cache: Any = None


class PaddedDecoder:
    """Decodes any causal model: each group is a batch of its own, with the model's own cache.

    A group's rows all have one length, so nothing is padded. Ended rows stay until all have ended.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._groups: dict[Key, _Group] = {}
        # transformers 5.27 calls it `cache`, and 5.19 `past_key_values`.
        arguments = inspect.signature(model.module.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"

    def clear(self) -> None:
        self._groups = {}

    def join(self, requests: list[Request]) -> torch.Tensor:
        for request in requests:
            ids = self._model.tensor([request.prompt_ids] * len(request.seeds))
            self._groups[request.key] = _Group(
                ids, self._model.sees(request.prompt_ids, request.images)
            )
        return torch.cat([self._next_logits(self._groups[each.key]) for each in requests])

    def arrange(self, batch: Mapping[Key, list[Row]], steps: int) -> Step:
        self._groups = {group: self._groups[group] for group in batch}
        slots = [self._model.tensor([row.sample for row in rows]) for rows in batch.values()]
        logits: dict[Key, torch.Tensor] = {}

        def advance(tokens: torch.Tensor) -> torch.Tensor:
            parts = tokens.split(list(map(len, slots)))
            for (group, rows), live, own in zip(batch.items(), slots, parts, strict=True):
                state = self._groups[group]
                # A group that has reached its limit repeats its last logits.
                if state.ids.shape[1] <= rows[0].last_position:
                    latest = state.ids[:, -1].index_copy(0, live, own)
                    state.ids = torch.cat([state.ids, latest[:, None]], dim=1)
                    logits[group] = self._next_logits(state).index_select(0, live)
            return torch.cat(list(logits.values()))

        return advance

    def _next_logits(self, state: _Group) -> torch.Tensor:
        # A model that returns no cache of this kind reads its whole sequence again.
        rows, length = state.ids.shape
        # At that length the cache's keys would be rotated in the old way.
        if state.cache is None or length - 1 == self._model.rope_switch:
            inputs = {"input_ids": state.ids} | self._model.shown_in_rows(state.seen, rows, length)
        else:
            inputs = {"input_ids": state.ids[:, -1:], self._cache_name: state.cache}
            if state.seen and state.seen.shift:
                inputs["position_ids"] = state.ids.new_full(
                    (rows, 1), length - 1 + state.seen.shift
                )
        output = self._model.module(**inputs, use_cache=True, logits_to_keep=1)
        state.cache = output.get(self._cache_name)
        return with_routes(self._model, output.logits[:, -1])
