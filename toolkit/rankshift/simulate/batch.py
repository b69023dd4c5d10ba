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
    """Its prompt, and what it has so far."""
    end: int
    """The tokens at which its turn ends."""
    to_read: int = 0
    """What must be read before it can go on. Of a new group, only the first row has any."""
    joined_at: int = 0


class Batch:
    """As in vLLM, the newest row gives way when the cache is full, and is later read again."""

    def __init__(self, costs: Costs, cache_tokens: float) -> None:
        self._costs, self._cache_tokens = costs, cache_tokens
        self.waiting: deque[Row] = deque()
        self.tokens = self._steps = 0
        self._running: dict[int, Row] = {}
        self._ends: list[tuple[int, int]] = []
        self._keys = itertools.count()

    def __len__(self) -> int:
        return len(self._running) + len(self.waiting)

    def admit(self) -> float:
        """Let in the rows that fit, and return the seconds that reading them takes."""
        running, read = self._running, 0
        while len(running) > 1 and self.tokens + len(running) > self._cache_tokens:
            self.waiting.appendleft(row := self._leave(next(reversed(running))))
            row.to_read = row.tokens
        # A row that would have to leave again within a few hundred steps stays out.
        while self.waiting and (
            not running or self.tokens + self.waiting[0].tokens <= 0.98 * self._cache_tokens
        ):
            row = running[key := next(self._keys)] = self.waiting.popleft()
            # Reading gives a row its next token.
            row.tokens, row.joined_at, read = row.tokens + 1, self._steps, read + row.to_read
            self.tokens += row.tokens
            heapq.heappush(self._ends, (self._steps + row.end - row.tokens, key))
        return read * self._costs.prompt_token

    def steps_to_next_change(self) -> int:
        while self._ends[0][1] not in self._running:
            heapq.heappop(self._ends)
        steps, rows = self._ends[0][0] - self._steps, len(self._running)
        room = self._cache_tokens - self.tokens
        return steps if rows == 1 or steps * rows <= room else max(1, int(room // rows))

    def seconds_for(self, steps: int) -> float:
        costs, rows = self._costs, len(self._running)
        context = self.tokens + rows * (steps - 1) / 2
        a_step = costs.decode_step + rows * costs.decode_row + context * costs.decode_context_token
        return steps * a_step

    def steps_in(self, seconds: float) -> int:
        """The first whole number of steps that lasts so long, or the next change."""
        most = self.steps_to_next_change()
        return min(most, math.ceil(most * seconds / (self.seconds_for(most) or 1)))

    def decode(self, steps: int) -> list[Row]:
        """Returns the rows whose turn has ended."""
        self._steps += steps
        self.tokens += steps * len(self._running)
        ended = []
        while self._ends and self._ends[0][0] <= self._steps:
            if (key := heapq.heappop(self._ends)[1]) in self._running:
                ended.append(self._leave(key))
        return ended

    def take_back(self) -> list[Row]:
        rows = [*map(self._leave, list(self._running)), *self.waiting]
        self.waiting.clear()
        return rows

    def _leave(self, key: int) -> Row:
        row = self._running.pop(key)
        row.tokens += self._steps - row.joined_at
        self.tokens -= row.tokens
        return row
