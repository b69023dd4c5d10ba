"""Hands groups to engines, to run the frozen models over them. That needs no change of role."""

from collections import deque

from rankshift.schedule.messages import GroupId, Score
from rankshift.schedule.state import Engine, State


class DeviceScoring:
    def __init__(self, state: State) -> None:
        self._state = state
        self.waiting: deque[GroupId] = deque()
        self._available = dict(enumerate(state.engines))
        """The engines that have no such group, those that have had none for the longest first."""
        self._scorers: dict[GroupId, int] = {}

    def note_scored(self, group: GroupId) -> None:
        index = self._scorers.pop(group, None)
        if index is not None:
            self._available[index] = self._state.engines[index]

    def hand_out(self) -> list[tuple[int, Score]]:
        """Give the waiting groups to free engines.

        Where there is none, the busy ones take turns, since none may come free.
        """
        orders = []
        while self.waiting and self._available:
            engine = min(self._available.values(), key=self._hindrance)
            del self._available[engine.index]
            free = self._state.free[engine.role]
            if engine.cell and engine.cell.index in free:
                free.move_to_end(engine.cell.index)
            group = self.waiting.popleft()
            self._scorers[group] = engine.index
            orders.append((engine.index, Score(group)))
        return orders

    def _hindrance(self, engine: Engine) -> int:
        """How many engines would have to wait while this one scores."""
        if engine.is_free:
            return 0
        return 1 if engine.generating else self._state.plan.cells.engines_per_cell
