"""Deals micro-batches to the seats of a round, so that no rank waits long for another."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rankshift.schedule.messages import BatchId, BatchSize, Round

# How many micro-batches a search may pass over, so that a long queue makes no event slow.
_MOST_TRIES = 32


class Batch(NamedTuple):
    """A micro-batch that waits for a seat."""

    id: BatchId
    size: BatchSize

    @property
    def seat_cost(self) -> float:
        """What it costs each of the ranks that compute it."""
        return self.size.cost / self.size.ranks


def dearest_first(batch: Batch) -> float:
    """The key by which the waiting micro-batches are sorted."""
    return -batch.seat_cost


@dataclass
class _Pass:
    """What one rank computes at once, or several ranks if it is a split micro-batch."""

    batches: list[Batch]
    ranks: int
    tokens: int
    cost: float

    def has_room_for(self, batch: Batch, most_tokens: int) -> bool:
        is_whole = self.ranks == batch.size.ranks == 1
        return is_whole and self.tokens + batch.size.tokens <= most_tokens


class Deal:
    """One round, led by `waiting[first]`. It leaves `waiting`, which is sorted, as it is.

    The round holds about `depth` micro-batches for each seat. Several share a seat only within
    `most_tokens`, so with 0 each is alone. A seat that costs less than `fill_to` gets more.
    """

    def __init__(
        self,
        waiting: Sequence[Batch],
        seats: int,
        most_tokens: int,
        depth: int = 1,
        first: int = 0,
        fill_to: float = 0.0,
    ) -> None:
        self._waiting = waiting
        self._seats = seats
        self._most_tokens = most_tokens
        self._passes: list[_Pass] = []
        self.taken: set[int] = set()
        """The places in `waiting` of the round's micro-batches."""
        self._seat_one_each(first)
        if most_tokens and depth > 1:
            self._deepen(depth)
        if most_tokens and (seats > 1 or fill_to):
            self._level(fill_to)

    @property
    def evenness(self) -> float:
        """The share of the ranks' time that goes to arithmetic, and not to waiting."""
        return self._work / (self._seats * self._dearest_cost)

    @property
    def waste(self) -> float:
        """The cost of the arithmetic that the ranks could have done while they wait."""
        return self._seats * self._dearest_cost - self._work

    def round(self) -> Round:
        seats = []
        # Widths are powers of two, so with the widest first each starts at a multiple of its own.
        for each in sorted(self._passes, key=lambda each: -each.ranks):
            seats += [tuple(batch.id for batch in each.batches)] * each.ranks
        return (*seats, *[()] * (self._seats - len(seats)))

    @property
    def _work(self) -> float:
        return sum(each.cost * each.ranks for each in self._passes)

    @property
    def _dearest_cost(self) -> float:
        return max(each.cost for each in self._passes)

    def _seat_one_each(self, first: int) -> None:
        """Give the seats to the micro-batches from `first` on, which are the nearest in cost."""
        empty = self._seats
        for place in self._places_from(first, self._seats + _MOST_TRIES):
            batch = self._waiting[place]
            if batch.size.ranks > empty:
                continue
            self._passes.append(
                _Pass([batch], batch.size.ranks, batch.size.tokens, batch.seat_cost)
            )
            self.taken.add(place)
            empty -= batch.size.ranks
            if not empty:
                return

    def _deepen(self, depth: int) -> None:
        """Add the next micro-batches, each to the seat that is then the cheapest."""
        for place in self._places_from(max(self.taken) + 1, (depth - 1) * self._seats):
            cheapest = min(self._passes, key=lambda each: each.cost)
            if not cheapest.has_room_for(self._waiting[place], self._most_tokens):
                return
            self._add(place, cheapest)

    def _level(self, least_cost: float) -> None:
        """Fill the time that each seat would wait for the dearest one."""
        dearest_cost = max(self._dearest_cost, least_cost)
        for each in sorted(self._passes, key=lambda each: each.cost):
            while True:
                place = self._filler(each, dearest_cost - each.cost)
                if place is None:
                    break
                self._add(place, each)

    def _filler(self, each: _Pass, gap: float) -> int | None:
        """Find the dearest micro-batch that costs at most `gap`, and fits into this pass."""
        # No micro-batch with more tokens than are left can fit, and cost grows with tokens.
        most_cost = min(gap, (self._most_tokens - each.tokens) * each.cost / each.tokens)
        if most_cost < self._waiting[-1].seat_cost:
            return None
        start = bisect_left(self._waiting, -most_cost, key=dearest_first)
        for place in self._places_from(start, len(self.taken) + _MOST_TRIES):
            if place not in self.taken and each.has_room_for(
                self._waiting[place], self._most_tokens
            ):
                return place
        return None

    def _places_from(self, start: int, count: int) -> range:
        return range(start, min(start + count, len(self._waiting)))

    def _add(self, place: int, each: _Pass) -> None:
        batch = self._waiting[place]
        each.batches.append(batch)
        each.tokens += batch.size.tokens
        each.cost += batch.seat_cost
        self.taken.add(place)
