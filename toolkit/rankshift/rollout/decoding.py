"""Two ways to get the next logits of a changing batch: with shared prompts, and plain."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F

from rankshift.models.module import Model, attend
from rankshift.rollout.engine import Key


class Row(NamedTuple):
    """An unfinished sample's latest token, and where it stands in its sequence."""

    sample: int
    token: int
    position: int


class Decoder(Protocol):
    def join(self, group: Key, prompt_ids: list[int], samples: int) -> torch.Tensor:
        """Read a prompt, and return the logits of each sample's first token."""

    def advance(self, batch: Mapping[Key, list[Row]]) -> torch.Tensor:
        """The next logits of each row, in order. Samples and groups left out have ended."""

    def clear(self) -> None:
        """Forget every group."""


# What a cache entry belongs to, where that is not a sample's number.
_PROMPT, _EMPTY = -1, -2
_STEPS_BETWEEN_REPACKS = 32


class SharedDecoder:
    """Keeps one lane of keys and values for each group: its prompt once, then its samples' tokens.

    A mask shows each sample the prompt and its own tokens. So a decode step reads every key once,
    in a single attention call for each layer, however many samples share it.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self.clear()

    def clear(self) -> None:
        # For each layer: (lanes x capacity, key or value, heads, head size).
        self._cache: dict[int, torch.Tensor] = {}
        self._lanes: list[Key] = []
        self._owners = np.empty((0, 0), np.int32)
        self._used = np.empty(0, np.int64)
        self._joined: dict[Key, dict[int, torch.Tensor]] = defaultdict(dict)

    def join(self, group: Key, prompt_ids: list[int], samples: int) -> torch.Tensor:
        def remember(
            layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
        ) -> torch.Tensor:
            self._joined[group][layer] = torch.stack([key, value], dim=1)
            return attend(query, key, value, scale)

        hidden = self._model.hidden_states(prompt_ids, list(range(len(prompt_ids))), remember)
        return self._model.head(hidden[-1:]).expand(samples, -1)

    def advance(self, batch: Mapping[Key, list[Row]]) -> torch.Tensor:
        counts = np.array([len(rows) for rows in batch.values()])
        if list(batch) != self._lanes or (self._used + counts).max() > self._owners.shape[1]:
            self._repack(batch)
        rows = [row for rows in batch.values() for row in rows]
        lanes, capacity, seats = *self._owners.shape, int(counts.max())
        lane = np.repeat(np.arange(lanes), counts)
        seat = np.concatenate([np.arange(count) for count in counts])
        entry = self._used[lane] + seat
        self._owners[lane, entry] = [row.sample for row in rows]
        self._used += counts
        length = int(self._used.max())

        # Queries sit in a grid of lanes by seats. A spare seat repeats row 0 and sees the prompt.
        row_in_seat = np.zeros((lanes, seats), np.int64)
        row_in_seat[lane, seat] = np.arange(len(rows))
        sample_in_seat = np.full((lanes, seats, 1), _PROMPT, np.int32)
        sample_in_seat[lane, seat, 0] = self._owners[lane, entry]
        to_device = self._model.tensor
        owners = to_device(self._owners[:, None, :length], torch.int32)
        visible = (owners == _PROMPT) | (owners == to_device(sample_in_seat, torch.int32))
        write, to_seats = to_device(lane * capacity + entry), to_device(row_in_seat.ravel())
        from_seats = to_device(lane * seats + seat)
        mask = None

        def recall(
            layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
        ) -> torch.Tensor:
            nonlocal mask
            cache = self._cache[layer]
            cache.index_copy_(0, write, torch.stack([key, value], dim=1))
            keys, values = cache.unflatten(0, (lanes, -1))[:, :length].permute(2, 0, 3, 1, 4)
            # Query heads that share a key head become more queries of that head.
            heads, size = key.shape[1:]
            grid = query.index_select(0, to_seats).view(lanes, seats, heads, -1, size)
            if mask is None:
                mask = torch.where(visible, 0, -torch.inf).to(query.dtype)
                mask = mask.repeat_interleave(grid.shape[3], dim=1).unsqueeze(1)
            output = F.scaled_dot_product_attention(
                grid.transpose(1, 2).flatten(2, 3), keys, values, mask, scale=scale
            )
            output = output.unflatten(2, (seats, -1)).transpose(1, 2)
            return output.reshape(lanes * seats, -1, size).index_select(0, from_seats)

        ids, positions = [row.token for row in rows], [row.position for row in rows]
        return self._model.head(self._model.hidden_states(ids, positions, recall))

    def _repack(self, batch: Mapping[Key, list[Row]]) -> None:
        """Give each group of `batch` a lane with room to grow, and drop what has ended."""
        joined = {group: self._joined[group] for group in batch if group in self._joined}
        self._joined.clear()
        sources, owners, end = [], [], self._owners.size
        for group, rows in batch.items():
            if group in joined:
                length = len(joined[group][0])
                sources.append(np.arange(end, end + length))
                owners.append(np.full(length, _PROMPT))
                end += length
            else:
                lane = self._lanes.index(group)
                live = np.isin(self._owners[lane], [_PROMPT, *(row.sample for row in rows)])
                sources.append(np.flatnonzero(live) + lane * self._owners.shape[1])
                owners.append(self._owners[lane, live])
        self._lanes, self._used = list(batch), np.array([len(source) for source in sources])
        growth = _STEPS_BETWEEN_REPACKS * np.array([len(rows) for rows in batch.values()])
        self._owners = np.full((len(batch), (self._used + growth).max()), _EMPTY, np.int32)
        in_use = np.arange(self._owners.shape[1]) < self._used[:, None]
        self._owners[in_use] = np.concatenate(owners)
        source = np.zeros(self._owners.shape, np.int64)
        source[in_use] = np.concatenate(sources)
        index = self._model.tensor(source.ravel())
        for layer in list(self._cache or next(iter(joined.values()))):
            parts = [self._cache[layer]] if layer in self._cache else []
            parts += [prompt.pop(layer) for prompt in joined.values()]
            self._cache[layer] = (torch.cat(parts) if joined else parts[0]).index_select(0, index)


@dataclass
class _PlainGroup:
    ids: torch.Tensor
    cache: Any = None


class PlainDecoder:
    """Works for any causal model: each group is a batch of its own, with the model's own cache.

    A group's rows all have one length, so nothing is padded. Ended rows stay until all have ended.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._groups: dict[Key, _PlainGroup] = {}

    def clear(self) -> None:
        self._groups = {}

    def join(self, group: Key, prompt_ids: list[int], samples: int) -> torch.Tensor:
        self._groups[group] = _PlainGroup(self._model.tensor([prompt_ids] * samples))
        return self._next_logits(self._groups[group])

    def advance(self, batch: Mapping[Key, list[Row]]) -> torch.Tensor:
        self._groups = {group: self._groups[group] for group in batch}
        logits = []
        for group, rows in batch.items():
            state, live = self._groups[group], self._model.tensor([row.sample for row in rows])
            latest = state.ids[:, -1:].clone()
            latest[live, 0] = self._model.tensor([row.token for row in rows])
            state.ids = torch.cat([state.ids, latest], dim=1)
            logits.append(self._next_logits(state)[live])
        return torch.cat(logits)

    def _next_logits(self, state: _PlainGroup) -> torch.Tensor:
        # A model that returns no cache of this kind reads its whole sequence again.
        inputs = {"input_ids": state.ids}
        if state.cache is not None:
            inputs = {"input_ids": state.ids[:, -1:], "past_key_values": state.cache}
        output = self._model.module(**inputs, use_cache=True, logits_to_keep=1)
        state.cache = output.get("past_key_values")
        return output.logits[:, -1]
