"""Two ways to get the next logits of a changing batch: with shared prompts, and plain."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from rankshift.device.graphs import Step
from rankshift.device.kernels import HIDDEN, attend_in_parts
from rankshift.engines.engine import Key, Request
from rankshift.models.module import Model
from rankshift.models.sharing import attend


class Row(NamedTuple):
    """An unfinished sample, where its latest token stands, and where its last input can."""

    sample: int
    position: int
    last_position: int


class Decoder(Protocol):
    def join(self, requests: list[Request]) -> torch.Tensor:
        """Read their prompts, and return the logits of each sample's first token."""

    def arrange(self, batch: Mapping[Key, list[Row]], steps: int) -> Step:
        """Fix the rows for at most so many steps. Samples and groups left out have ended.

        The result takes each row's latest token, in order, and gives its next logits. It never
        waits for the device, so a row may run on past its end.
        """

    def clear(self) -> None:
        """Forget every group."""


def _with_routes(
    model: Model, logits: torch.Tensor, ends: torch.Tensor | None = None
) -> torch.Tensor:
    """Where routing is replayed, the experts of each row's last input follow its logits.

    `ends` says where those inputs are, if the rows differ in length.
    """
    if not model.routing.replays:
        return logits
    routes = model.routing.last_pass()
    routes = routes.unflatten(0, (len(logits), -1))[:, -1] if ends is None else routes[ends]
    return torch.cat([logits.float(), routes.flatten(1).float()], dim=1)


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
        self._parts = 1
        self._owners = np.empty((0, 0), np.int32)
        self._used = np.empty(0, np.int64)
        self._joined: dict[Key, dict[int, torch.Tensor]] = defaultdict(dict)

    def join(self, requests: list[Request]) -> torch.Tensor:
        model, lengths = self._model, [len(request.prompt_ids) for request in requests]

        def remember(
            layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
        ) -> torch.Tensor:
            entries = torch.stack([key, value], dim=1).split(lengths)
            for request, own in zip(requests, entries, strict=True):
                self._joined[request.key][layer] = own
            parts = zip(*(each.split(lengths) for each in (query, key, value)), strict=True)
            return torch.cat([attend(q, k, v, scale) for q, k, v in parts])

        ids = model.tensor([token for request in requests for token in request.prompt_ids])
        positions = model.tensor(np.concatenate([np.arange(length) for length in lengths]))
        ends = model.tensor(np.cumsum(lengths) - 1)
        hidden = model.hidden_states(ids, positions, remember).index_select(0, ends)
        rows = np.repeat(np.arange(len(requests)), [len(request.seeds) for request in requests])
        return _with_routes(model, model.head(hidden), ends).index_select(0, model.tensor(rows))

    def arrange(self, batch: Mapping[Key, list[Row]], steps: int) -> Step:
        counts = np.array([len(rows) for rows in batch.values()])
        is_same = not self._joined and list(batch) == self._lanes
        if not is_same or self._needed(counts * steps) > self._owners.shape[1]:
            self._repack(batch, counts * max(steps, _STEPS_BETWEEN_REPACKS))
        for lane, rows in enumerate(batch.values()):
            coming = self._owners[lane, self._used[lane] :]
            coming[:] = _EMPTY
            coming[: len(rows) * steps] = [row.sample for row in rows] * steps
        # Parts must lie evenly in memory, and so cover their whole lanes.
        owners = self._owners[:, : self._needed(counts * steps) if self._parts == 1 else None]
        step = _SharedStep(self._model, self._cache, batch, owners, self._used, self._parts)
        repeated = self._model.device.repeated(step, steps)

        def advance(tokens: torch.Tensor) -> torch.Tensor:
            self._used = self._used + counts
            return repeated(tokens)

        return advance

    def _needed(self, growth: np.ndarray) -> int:
        """The entries of the longest lane, once each has grown."""
        longest = int((self._used + growth).max())
        return longest + -longest % self._model.device.pace.alignment

    def _repack(self, batch: Mapping[Key, list[Row]], growth: np.ndarray) -> None:
        """Give each group of `batch` a lane with room to grow, and drop what has ended."""
        joined = {group: self._joined[group] for group in batch if group in self._joined}
        self._joined.clear()
        sources, owners = [], []
        for group, rows in batch.items():
            if group in joined:
                owners.append(np.full(len(joined[group][0]), _PROMPT))
                sources.append(np.zeros(len(owners[-1]), np.int64))
            else:
                lane = self._lanes.index(group)
                written = self._owners[lane, : self._used[lane]]
                live = np.isin(written, [_PROMPT, *(row.sample for row in rows)])
                sources.append(np.flatnonzero(live) + lane * self._owners.shape[1])
                owners.append(written[live])
        self._lanes, self._used = list(batch), np.array([len(source) for source in sources])
        # An entry that nobody owns is masked, and only has to be finite.
        self._cache = self._cache or {n: t[:1] for n, t in next(iter(joined.values())).items()}
        device, capacity = self._model.device, self._needed(growth)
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
            cache = self._cache[layer] = self._cache[layer].index_select(0, index)
            for group, prompts in joined.items():
                prompt = prompts.pop(layer)
                cache[starts[group] : starts[group] + len(prompt)] = prompt


class _SharedStep:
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
        self._model, self._cache, self._parts, to_device = model, cache, parts, model.tensor
        counts = np.array([len(rows) for rows in batch.values()])
        samples, positions, last = np.array([row for rows in batch.values() for row in rows]).T
        lanes, seats = len(counts), int(counts.max())
        lane = np.repeat(np.arange(lanes), counts)
        seat = np.concatenate([np.arange(count) for count in counts])
        capacity = len(cache[0]) // lanes

        # Queries sit in a grid of lanes by seats. A spare seat repeats row 0 and sees the prompt.
        row_in_seat = np.zeros((lanes, seats), np.int64)
        row_in_seat[lane, seat] = np.arange(len(samples))
        sample_in_seat = np.full((lanes, seats, 1), _PROMPT, np.int32)
        sample_in_seat[lane, seat, 0] = samples
        owner = to_device(owners[:, None], torch.int32)
        self._sees = (owner == _PROMPT) | (owner == to_device(sample_in_seat, torch.int32))
        self._to_seats = to_device(row_in_seat.ravel())
        self._from_seats = to_device(lane * seats + seat)

        self._positions, self._last_positions = to_device(positions), to_device(last)
        self._write = to_device(lane * capacity + used[lane] + seat)
        self._ends = to_device((used + counts)[:, None, None])
        self._row_strides = to_device(counts[lane])
        self._lane_strides = to_device(counts[:, None, None])

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        (lanes, seats, length), parts = self._sees.shape, self._parts
        visible = self._sees & (torch.arange(length, device=tokens.device) < self._ends)
        mask = None

        def recall(
            layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
        ) -> torch.Tensor:
            nonlocal mask
            cache = self._cache[layer]
            cache.index_copy_(0, self._write, torch.stack([key, value], dim=1))
            keys, values = cache.unflatten(0, (lanes * parts, -1))[:, :length].permute(
                2, 0, 3, 1, 4
            )
            # Query heads that share a key head become more queries of that head.
            heads, size = key.shape[1:]
            grid = query.index_select(0, self._to_seats).view(lanes, seats, heads, -1, size)
            if mask is None:
                mask = _mask(visible, parts, grid.shape[3], query.dtype)
            queries = grid.transpose(1, 2).flatten(2, 3)
            output = attend_in_parts(queries, keys, values, mask, scale, parts)
            output = output.unflatten(2, (seats, -1)).transpose(1, 2)
            return output.reshape(lanes * seats, -1, size).index_select(0, self._from_seats)

        hidden = self._model.hidden_states(tokens, self._positions, recall)
        self._positions.add_(1).clamp_(max=self._last_positions)
        self._write.add_(self._row_strides)
        self._ends.add_(self._lane_strides)
        return _with_routes(self._model, self._model.head(hidden))


def _mask(visible: torch.Tensor, parts: int, copies: int, dtype: torch.dtype) -> torch.Tensor:
    """From (lanes, seats, keys) to (lanes x parts, 1, seats x copies, keys of a part)."""
    mask = torch.full_like(visible, HIDDEN, dtype=dtype).masked_fill_(visible, 0)
    mask = mask.unflatten(2, (parts, 1, -1)).transpose(1, 2).expand(-1, -1, -1, copies, -1)
    return mask.reshape(len(visible) * parts, 1, -1, mask.shape[-1])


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
        # transformers 5.27 calls it `cache`, and 5.19 `past_key_values`.
        arguments = inspect.signature(model.module.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"

    def clear(self) -> None:
        self._groups = {}

    def join(self, requests: list[Request]) -> torch.Tensor:
        for request in requests:
            ids = self._model.tensor([request.prompt_ids] * len(request.seeds))
            self._groups[request.key] = _PlainGroup(ids)
        return torch.cat([self._next_logits(self._groups[each.key]) for each in requests])

    def arrange(self, batch: Mapping[Key, list[Row]], steps: int) -> Step:
        self._groups = {group: self._groups[group] for group in batch}
        seats = [self._model.tensor([row.sample for row in rows]) for rows in batch.values()]
        logits: dict[Key, torch.Tensor] = {}

        def advance(tokens: torch.Tensor) -> torch.Tensor:
            parts = tokens.split(list(map(len, seats)))
            for (group, rows), live, own in zip(batch.items(), seats, parts, strict=True):
                # A group that has reached its limit repeats its last logits.
                if (state := self._groups[group]).ids.shape[1] <= rows[0].last_position:
                    latest = state.ids[:, -1].index_copy(0, live, own)
                    state.ids = torch.cat([state.ids, latest[:, None]], dim=1)
                    logits[group] = self._next_logits(state).index_select(0, live)
            return torch.cat(list(logits.values()))

        return advance

    def _next_logits(self, state: _PlainGroup) -> torch.Tensor:
        # A model that returns no cache of this kind reads its whole sequence again.
        inputs = {"input_ids": state.ids}
        # At that length the cache's keys would be rotated in the old way.
        if state.cache is not None and state.ids.shape[1] - 1 != self._model.rope_switch:
            inputs = {"input_ids": state.ids[:, -1:], self._cache_name: state.cache}
        output = self._model.module(**inputs, use_cache=True, logits_to_keep=1)
        state.cache = output.get(self._cache_name)
        return _with_routes(self._model, output.logits[:, -1])
