"""A simulated engine: rows that each gain a token in a decode step, in a cache of finite size."""

import heapq
import itertools
import math
from collections import deque
from dataclasses import dataclass

from rankshift.schedule.messages import GroupId
from rankshift.simulate.scenario import Costs


@dataclass(slots=True)
class Row:
    group: GroupId
    number: int
    tokens: int
    """The row's length so far, with its prompt."""
    end: int
    """The length at which the row's turn ends."""
    to_read: int = 0
    """The tokens to read before the row can go on. In a new group, only the first row has any."""
    joined_at: int = 0


class Batch:
    """As in vLLM, the newest row gives way when the cache is full, and is later read again."""

    def __init__(self, costs: Costs, cache_tokens: float) -> None:
        self._costs = costs
        self._cache_tokens = cache_tokens
        self.waiting: deque[Row] = deque()
        self.tokens = 0
        """The tokens that the running rows hold in the cache."""
        self.generated = 0
        """The tokens that it has generated in all."""
        self._steps = 0
        self._running: dict[int, Row] = {}
        self._ends: list[tuple[int, int]] = []
        """A heap of the decode step at which each row ends, with its key. Some rows have left."""
        self._keys = itertools.count()

    def __len__(self) -> int:
        return len(self._running) + len(self.waiting)

    def admit(self) -> float:
        """Let in the rows that fit, and return the seconds that reading them takes."""
        running = self._running
        read = 0
        while len(running) > 1 and self.tokens + len(running) > self._cache_tokens:
            newest = next(reversed(running))
            row = self._leave(newest)
            row.to_read = row.tokens
            self.waiting.appendleft(row)
        # A row that would have to leave again within a few hundred steps stays out.
        while self.waiting and (
            not running or self.tokens + self.waiting[0].tokens <= 0.98 * self._cache_tokens
        ):
            row = self.waiting.popleft()
            key = next(self._keys)
            running[key] = row
            read += row.to_read
            # Reading gives a row its next token.
            row.tokens += 1
            self.generated += 1
            row.joined_at = self._steps
            self.tokens += row.tokens
            heapq.heappush(self._ends, (self._steps + row.end - row.tokens, key))
        return read * self._costs.prompt_token

    def steps_to_next_change(self) -> int:
        """The decode steps until a row ends its turn, or the cache is full."""
        while self._ends[0][1] not in self._running:
            heapq.heappop(self._ends)
        first_end, _ = self._ends[0]
        steps = first_end - self._steps
        rows = len(self._running)
        room = self._cache_tokens - self.tokens
        if rows == 1 or steps * rows <= room:
            return steps
        return max(1, int(room // rows))

    def seconds_for(self, steps: int) -> float:
        costs = self._costs
        rows = len(self._running)
        context = self.tokens + rows * (steps - 1) / 2
        a_step = costs.decode_step + rows * costs.decode_row + context * costs.decode_context_token
        return steps * a_step

    def steps_in(self, seconds: float) -> int:
        """The fewest decode steps that last so long, but no more than those to the next change."""
        most = self.steps_to_next_change()
        return min(most, math.ceil(most * seconds / (self.seconds_for(most) or 1)))

    def decode(self, steps: int) -> list[Row]:
        """Take so many decode steps, and return the rows whose turn has ended."""
        self._steps += steps
        self.tokens += steps * len(self._running)
        self.generated += steps * len(self._running)
        ended = []
        while self._ends and self._ends[0][0] <= self._steps:
            _, key = heapq.heappop(self._ends)
            if key in self._running:
                ended.append(self._leave(key))
        return ended

    def preempt(self) -> list[Row]:
        """Empty the batch, and return its rows."""
        rows = [self._leave(key) for key in list(self._running)]
        rows += self.waiting
        self.waiting.clear()
        return rows

    def _leave(self, key: int) -> Row:
        row = self._running.pop(key)
        row.tokens += self._steps - row.joined_at
        self.tokens -= row.tokens
        return row
