"""The two orders: which groups begin when, and which of them share a step."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain, count, islice

from rankshift.schedule.messages import GroupId, Kind, Scored
from rankshift.schedule.state import Plan, State


class Fixed:
    """Each group has its step and its place there from the start."""

    def __init__(self, plan: Plan, state: State) -> None:
        self.plan = plan
        self.state = state
        self.steps: defaultdict[int, dict[int, Scored]] = defaultdict(dict)
        """Each step's scored training groups, by their places in it."""

    def opening(self, step: int) -> Iterable[GroupId]:
        """The training groups that may begin once `step` is within the lag."""
        groups = self.plan.count(step, Kind.TRAINING)
        return (GroupId(step, position) for position in range(groups))

    def note_begun(self, group: GroupId) -> None:
        pass

    def note_generated(self, group: GroupId) -> None:
        # A group that may yet give its place away counts only once it is known to stay.
        if not self.plan.max_redraws:
            self.state.generated[group.step] += 1

    def note_dropped(self, group: GroupId) -> int:
        """Note that a flat group is dropped. Returns the step under which it is filed."""
        return group.step

    def place(self, event: Scored) -> int | None:
        """Put a scored group in its step. Returns its place, if that is the step being trained."""
        group = event.group
        if self.plan.max_redraws:
            self.state.generated[group.step] += 1
        self.steps[group.step][group.position] = event
        return group.position if group.step == self.state.step else None

    def enter_step(self) -> None:
        pass


class FirstDone(Fixed):
    """A step takes groups as they are scored, and keeps room for those that would grow too old."""

    def __init__(self, plan: Plan, state: State) -> None:
        super().__init__(plan, state)
        frontier = plan.first_step * plan.groups_per_step + len(plan.passed_over)
        self._places = chain(plan.passed_over, count(frontier))
        self._last_steps: dict[GroupId, int] = {}
        """For each group that has begun and has no step, the last step that could take it."""
        self._due: Counter[int] = Counter()
        """How many of those groups have each step as their last."""
        self._held: list[Scored] = []
        """Scored groups for which the step being trained has no room."""

    def opening(self, step: int) -> Iterable[GroupId]:
        places = islice(self._places, self.plan.count(step, Kind.TRAINING))
        return (GroupId(*divmod(place, self.plan.groups_per_step)) for place in places)

    def note_begun(self, group: GroupId) -> None:
        last = self.state.version + (self.plan.max_age or 0)
        self._last_steps[group] = last
        self._due[last] += 1

    def note_generated(self, group: GroupId) -> None:
        """Do nothing: a group counts for a step only once that step has taken it."""

    def note_dropped(self, group: GroupId) -> int:
        self._forget(group)
        return self.state.step

    def _forget(self, group: GroupId) -> None:
        last = self._last_steps.pop(group)
        self._due[last] -= 1
        if not self._due[last]:
            del self._due[last]

    def place(self, event: Scored) -> int | None:
        members = self.steps[self.state.step]
        if not self._has_room_for(self._last_steps[event.group]):
            self._held.append(event)
            return None
        self._forget(event.group)
        self.state.generated[self.state.step] += 1
        place = len(members)
        members[place] = event
        return place

    def enter_step(self) -> None:
        held = self._held
        self._held = []
        for event in held:
            self.place(event)

    def _has_room_for(self, last: int) -> bool:
        """Whether a place is left in this step that no group with an earlier last step needs."""
        size = self.plan.groups_per_step
        step = self.state.step
        room = size - len(self.steps[step])
        if not room:
            return False
        more_urgent = 0
        for due in sorted(due for due in self._due if due < last):
            more_urgent += self._due[due]
            places_until_due = room + size * (due - step)
            if more_urgent >= places_until_due:
                return False
        return True
