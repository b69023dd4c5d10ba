"""Hands groups to ranks, to run the frozen models over them. That needs no change of role."""

from collections import deque

from rankshift.schedule.messages import GroupId, Score
from rankshift.schedule.state import State


class DeviceScoring:
    def __init__(self, state: State) -> None:
        self._state = state
        self.waiting: deque[GroupId] = deque()
        self._spare = dict(enumerate(state.ranks))
        """The ranks that have no such group, those that have had none for the longest first."""
        self._scorers: dict[GroupId, int] = {}

    def note_scored(self, group: GroupId) -> None:
        index = self._scorers.pop(group, None)
        if index is not None:
            self._spare[index] = self._state.ranks[index]

    def hand_out(self) -> list[tuple[int, Score]]:
        """Give the waiting groups to free ranks.

        Where there is none, the busy ranks take turns, since none may come free.
        """
        orders = []
        while self.waiting and self._spare:
            rank = min(self._spare.values(), key=lambda rank: not rank.is_free)
            del self._spare[rank.index]
            free = self._state.free[rank.role]
            if rank.index in free:
                free.move_to_end(rank.index)
            group = self.waiting.popleft()
            self._scorers[group] = rank.index
            orders.append((rank.index, Score(group)))
        return orders
