"""Decoding on the packed path, where a group's samples share their prompt's keys and values."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate

import numpy as np
import torch

from rankshift.device.graphs import Step
from rankshift.device.kernels import HIDDEN, attend_in_parts
from rankshift.engines.decoding import Row, with_routes
from rankshift.engines.engine import Key, Request
from rankshift.models.module import Model
from rankshift.models.sharing import attend

# What a cache entry belongs to, where that is not a sample's number.
_PROMPT = -1
_EMPTY = -2
_STEPS_BETWEEN_REPACKS = 32


class PackedDecoder:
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
        self._parts = 1
        self._owners = np.empty((0, 0), np.int32)
        self._used = np.empty(0, np.int64)
        self._joined: dict[Key, dict[int, torch.Tensor]] = defaultdict(dict)
        self._shifts: dict[Key, int] = {}
        """By how much images have moved the positions of what follows a prompt."""

    def join(self, requests: list[Request]) -> torch.Tensor:
        model = self._model
        lengths = [len(request.prompt_ids) for request in requests]

        def remember(
            layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
        ) -> torch.Tensor:
            entries = torch.stack([key, value], dim=1).split(lengths)
            for request, own in zip(requests, entries, strict=True):
                self._joined[request.key][layer] = own
            parts = zip(*(each.split(lengths) for each in (query, key, value)), strict=True)
            return torch.cat([attend(q, k, v, scale) for q, k, v in parts])

        ids = model.tensor([token for request in requests for token in request.prompt_ids])
        positions = np.concatenate([np.arange(length) for length in lengths])
        seen = [model.sees(request.prompt_ids, request.images) for request in requests]
        for request, own in zip(requests, seen, strict=True):
            # A sample's next turn has the same key.
            self._shifts.pop(request.key, None)
            if own:
                self._shifts[request.key] = own.shift
        starts = accumulate(lengths, initial=0)
        images = model.shown(list(zip(starts, seen, strict=False)), positions[None])
        ends = model.tensor(np.cumsum(lengths) - 1)
        hidden = model.hidden_states(ids, model.tensor(positions), remember, **images)
        hidden = hidden.index_select(0, ends)
        rows = np.repeat(np.arange(len(requests)), [len(request.seeds) for request in requests])
        return with_routes(model, model.head(hidden), ends).index_select(0, model.tensor(rows))

    def arrange(self, batch: Mapping[Key, list[Row]], steps: int) -> Step:
        self._shifts = {group: by for group, by in self._shifts.items() if group in batch}
        shifted = {key: [row.moved(by) for row in batch[key]] for key, by in self._shifts.items()}
        batch = {**batch, **shifted}
        counts = np.array([len(rows) for rows in batch.values()])
        is_same = not self._joined and list(batch) == self._lanes
        if not is_same or self._needed(counts * steps) > self._owners.shape[1]:
            self._repack(batch, counts * max(steps, _STEPS_BETWEEN_REPACKS))
        for lane, rows in enumerate(batch.values()):
            coming = self._owners[lane, self._used[lane] :]
            coming[:] = _EMPTY
            coming[: len(rows) * steps] = [row.sample for row in rows] * steps
        # Parts must lie evenly in memory, and so cover their whole lanes.
        owners = self._owners
        if self._parts == 1:
            owners = owners[:, : self._needed(counts * steps)]
        step = _PackedStep(self._model, self._cache, batch, owners, self._used, self._parts)
        repeated = self._model.device.repeated(step, steps)

        def advance(tokens: torch.Tensor) -> torch.Tensor:
            self._used = self._used + counts
            return repeated(tokens)

        return advance

    def _needed(self, growth: np.ndarray) -> int:
        """Count the entries of the longest lane, once each has grown."""
        longest = int((self._used + growth).max())
        return longest + -longest % self._model.device.pace.alignment

    def _repack(self, batch: Mapping[Key, list[Row]], growth: np.ndarray) -> None:
        """Give each group of `batch` a lane with room to grow, and drop what has ended."""
        joined = {group: self._joined[group] for group in batch if group in self._joined}
        self._joined.clear()
        sources, owners = self._live_entries(batch, joined)
        self._lanes = list(batch)
        self._used = np.array([len(source) for source in sources])
        # An entry that nobody owns is masked, and only has to be finite.
        if not self._cache:
            prompts = next(iter(joined.values()))
            self._cache = {layer: entries[:1] for layer, entries in prompts.items()}
        device = self._model.device
        capacity = self._needed(growth)
        self._parts = device.key_parts(len(batch), self._cache[0], capacity)
        capacity += -capacity % (self._parts * device.pace.alignment)
        self._owners = np.full((len(batch), capacity), _EMPTY, np.int32)
        in_use = np.arange(capacity) < self._used[:, None]
        self._owners[in_use] = np.concatenate(owners)
        source = np.zeros(self._owners.shape, np.int64)
        source[in_use] = np.concatenate(sources)
        index = self._model.tensor(source.ravel())
        starts = {group: self._lanes.index(group) * capacity for group in joined}
        for layer in self._cache:
            cache = self._cache[layer].index_select(0, index)
            self._cache[layer] = cache
            for group, prompts in joined.items():
                prompt = prompts.pop(layer)
                cache[starts[group] : starts[group] + len(prompt)] = prompt

    def _live_entries(
        self, batch: Mapping[Key, list[Row]], joined: dict[Key, dict[int, torch.Tensor]]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """For each group, find where the entries that it keeps lie now, and who owns them."""
        sources = []
        owners = []
        for group, rows in batch.items():
            if group in joined:
                # Its prompt is not in the cache yet, and will be written over these entries.
                length = len(joined[group][0])
                sources.append(np.zeros(length, np.int64))
                owners.append(np.full(length, _PROMPT))
            else:
                lane = self._lanes.index(group)
                written = self._owners[lane, : self._used[lane]]
                live = np.isin(written, [_PROMPT, *(row.sample for row in rows)])
                sources.append(np.flatnonzero(live) + lane * self._owners.shape[1])
                owners.append(written[live])
        return sources, owners


class _PackedStep:
    """One decode step of fixed rows. All that changes from one to the next is on the device."""

    def __init__(
        self,
        model: Model,
        cache: dict[int, torch.Tensor],
        batch: Mapping[Key, list[Row]],
        owners: np.ndarray,
        used: np.ndarray,
        parts: int,
    ) -> None:
        """`owners` covers the entries that the steps will write, and `used` those before them."""
        self._model = model
        self._cache = cache
        self._parts = parts
        to_device = model.tensor
        counts = np.array([len(rows) for rows in batch.values()])
        samples, positions, last = np.array([row for rows in batch.values() for row in rows]).T
        lanes = len(counts)
        slots = int(counts.max())
        lane = np.repeat(np.arange(lanes), counts)
        slot = np.concatenate([np.arange(count) for count in counts])
        capacity = len(cache[0]) // lanes

        # Queries sit in a grid of lanes by slots. A spare slot repeats row 0 and sees the prompt.
        row_in_slot = np.zeros((lanes, slots), np.int64)
        row_in_slot[lane, slot] = np.arange(len(samples))
        sample_in_slot = np.full((lanes, slots, 1), _PROMPT, np.int32)
        sample_in_slot[lane, slot, 0] = samples
        owner = to_device(owners[:, None], torch.int32)
        self._sees = (owner == _PROMPT) | (owner == to_device(sample_in_slot, torch.int32))
        self._to_slots = to_device(row_in_slot.ravel())
        self._from_slots = to_device(lane * slots + slot)

        self._positions = to_device(positions)
        self._last_positions = to_device(last)
        self._write = to_device(lane * capacity + used[lane] + slot)
        self._ends = to_device((used + counts)[:, None, None])
        self._row_strides = to_device(counts[lane])
        self._lane_strides = to_device(counts[:, None, None])

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        lanes, slots, length = self._sees.shape
        parts = self._parts
        visible = self._sees & (torch.arange(length, device=tokens.device) < self._ends)
        mask = None

        def recall(
            layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
        ) -> torch.Tensor:
            nonlocal mask
            cache = self._cache[layer]
            cache.index_copy_(0, self._write, torch.stack([key, value], dim=1))
            in_parts = cache.unflatten(0, (lanes * parts, -1))[:, :length]
            keys, values = in_parts.permute(2, 0, 3, 1, 4)
            # Query heads that share a key head become more queries of that head.
            heads, size = key.shape[1:]
            grid = query.index_select(0, self._to_slots).view(lanes, slots, heads, -1, size)
            if mask is None:
                mask = _mask(visible, parts, grid.shape[3], query.dtype)
            queries = grid.transpose(1, 2).flatten(2, 3)
            output = attend_in_parts(queries, keys, values, mask, scale, parts)
            output = output.unflatten(2, (slots, -1)).transpose(1, 2)
            return output.reshape(lanes * slots, -1, size).index_select(0, self._from_slots)

        hidden = self._model.hidden_states(tokens, self._positions, recall)
        self._positions.add_(1).clamp_(max=self._last_positions)
        self._write.add_(self._row_strides)
        self._ends.add_(self._lane_strides)
        return with_routes(self._model, self._model.head(hidden))


def _mask(visible: torch.Tensor, parts: int, copies: int, dtype: torch.dtype) -> torch.Tensor:
    """Turn `visible` into an additive mask.

    Its shape goes from (lanes, slots, keys) to (lanes x parts, 1, slots x copies, keys of a part).
    """
    mask = torch.full_like(visible, HIDDEN, dtype=dtype).masked_fill_(visible, 0)
    mask = mask.unflatten(2, (parts, 1, -1)).transpose(1, 2).expand(-1, -1, -1, copies, -1)
    return mask.reshape(len(visible) * parts, 1, -1, mask.shape[-1])
