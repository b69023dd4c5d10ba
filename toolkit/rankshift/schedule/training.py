"""The coordinator's books on training: which micro-batches wait, and which make the next round."""

import math
from bisect import insort
from collections import defaultdict, deque
from typing import NamedTuple

from rankshift.schedule.messages import BatchId, GroupId, Kind, Role, Round, Scored, Trained
from rankshift.schedule.rounds import Batch, Deal, dearest_first
from rankshift.schedule.state import Rank, State

# While more micro-batches are on their way, a round that is less even waits for them.
_EVEN_ENOUGH = 0.9
# How many of the dearest micro-batches are tried as the leader of an even round.
_MOST_LEADERS = 16
# The share of their room that seats can be expected to fill.
_WELL_PACKED = 0.95


class _Taken(NamedTuple):
    """A round that a cell has been sent."""

    sent_at: float
    cost: float
    """With its waste. Trainers that are short of work would otherwise seem slow, and too few."""
    groups: float
    """How many groups its micro-batches amount to."""


class Training:
    def __init__(self, state: State) -> None:
        self._state = state
        self._plan = state.plan
        self.unscored = 0
        """The coming update's groups that have not been offered yet."""
        self._waiting: list[Batch] = []
        self._batch_counts: dict[GroupId, int] = {}
        self._under_way: defaultdict[int, deque[_Taken]] = defaultdict(deque)
        """By cell, the rounds that it has not reported, oldest first."""
        self._offered_at = 0.0
        self._rounds_left = 0
        """In a supervised run, the equal rounds that the waiting micro-batches are to make."""
        self._waiting_cost = 0.0
        self._next: tuple[Deal, bool] | None = None
        """The next round and whether it is even enough, until the waiting micro-batches change."""

    @property
    def is_done(self) -> bool:
        """Whether all of the coming update's micro-batches are trained."""
        return not (self.unscored or self._waiting or self._under_way)

    def offer(self, event: Scored) -> None:
        """Let the trainers have a group of the coming update."""
        self.unscored -= 1
        self._next = None
        if not event.batches:
            return
        self._waiting_cost += event.cost
        self._rounds_left = 0
        self._state.ready[event.group] = len(event.batches)
        self._batch_counts[event.group] = len(event.batches)
        for number, size in enumerate(event.batches):
            insort(self._waiting, Batch(BatchId(event.group, number), size), key=dearest_first)
        self._offered_at = self._state.now

    def next_deal(self) -> tuple[Deal, float]:
        """Return the next round, and the time until which it should wait for a better one.

        An uneven round waits for more micro-batches as long as its ranks would wait inside it.
        """
        if self._next is None:
            self._next = self._best_deal()
        deal, is_good = self._next
        if is_good:
            return deal, 0.0
        return deal, self._offered_at + self._state.rates.pass_s(deal.waste)

    def take(self, deal: Deal, rank: Rank) -> Round:
        """Count a round as this cell's."""
        state = self._state
        cost = 0.0
        groups = 0.0
        for place in sorted(deal.taken, reverse=True):
            batch = self._waiting.pop(place)
            group = batch.id.group
            cost += batch.size.cost
            if group.kind is Kind.TRAINING:
                state.trainers.add(rank.index)
            groups += 1 / self._batch_counts[group]
            state.ready[group] -= 1
            if not state.ready[group]:
                del state.ready[group]
                del self._batch_counts[group]
        self._next = None
        self._under_way[rank.index].append(_Taken(state.now, cost + deal.waste, groups))
        state.untaken_tokens -= cost / self._plan.epochs
        self._waiting_cost -= cost
        self._rounds_left -= 1
        rank.training += 1
        return deal.round()

    def note_trained(self, event: Trained, rank: Rank) -> None:
        rounds = self._under_way[rank.index]
        taken = rounds.popleft()
        if not rounds:
            del self._under_way[rank.index]
        rank.training -= 1
        self._state.rates.note_trained(event.seconds, taken.cost, taken.groups)

    def _best_deal(self) -> tuple[Deal, bool]:
        """Return the dearest even round and True, or else the dearest round and False."""
        dearest = self._deal(0)
        if not self.unscored or dearest.evenness >= _EVEN_ENOUGH:
            return dearest, True
        for first in range(1, min(len(self._waiting), _MOST_LEADERS)):
            deal = self._deal(first)
            if deal.evenness >= _EVEN_ENOUGH:
                return deal, True
        return dearest, False

    def _deal(self, first: int) -> Deal:
        plan = self._plan
        most_tokens = 0 if plan.trains_singly else plan.micro_batch_tokens
        if plan.is_supervised and most_tokens:
            return Deal(self._waiting, plan.cells.size, most_tokens, fill_to=self._equal_share())
        return Deal(self._waiting, plan.cells.size, most_tokens, self._depth(), first)

    def _equal_share(self) -> float:
        """The cost of a seat, if each cell is to get equally many rounds, and as few as can be."""
        cells = self._plan.cells
        if self._rounds_left <= 0:
            tokens = sum(batch.size.tokens for batch in self._waiting)
            room = _WELL_PACKED * cells.count * cells.size * self._plan.micro_batch_tokens
            self._rounds_left = cells.count * math.ceil(tokens / room)
        share = self._waiting_cost / (self._rounds_left * cells.size)
        # A seat stops short of its limit by half of the cheapest micro-batch, on average.
        return share + self._waiting[-1].seat_cost / (1 if self._rounds_left == 1 else 2)

    def _depth(self) -> int:
        """How many small micro-batches should share a seat."""
        cells = self._plan.cells
        if cells.shards == 1:
            # Seats shrink as the step runs out, so that the trainers finish together.
            return max(1, len(self._waiting) // (4 * cells.ranks))
        # Each round gathers all weights, so there are as few as will occupy every cell that
        # trains or is free to, and has not been served just now.
        state = self._state
        served = sum(rounds[-1].sent_at == state.now for rounds in self._under_way.values())
        takers = state.members[Role.TRAINING] + len(state.free[Role.ROLLOUT]) - served
        share = len(self._waiting) / (max(1, takers) * cells.size)
        return max(1, math.floor(share)) if self.unscored else math.ceil(share)
