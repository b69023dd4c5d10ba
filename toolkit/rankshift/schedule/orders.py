"""The two orders: which groups begin when, and which of them share a step."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain, count, islice

from rankshift.schedule.messages import GroupId, Kind, Scored
from rankshift.schedule.state import Plan, State


class Fixed:
    """Each group has its step and its place there from the start."""

    def __init__(self, plan: Plan, state: State) -> None:
        self.plan, self.state = plan, state
        self.steps: defaultdict[int, dict[int, Scored]] = defaultdict(dict)
        """Each step's scored training groups, by their places in it."""

    def opening(self, step: int) -> Iterable[GroupId]:
        """The training groups that may begin once `step` is within the lag."""
        return (GroupId(step, at) for at in range(self.plan.count(step, Kind.TRAINING)))

    def note_begun(self, group: GroupId) -> None:
        pass

    def note_generated(self, group: GroupId) -> None:
        # One that may yet give its place away counts only once it is known to stay.
        self.state.generated[group.step] += not self.plan.max_redraws

    def note_dropped(self, group: GroupId) -> int:
        """Returns the step under which it is filed."""
        return group.step

    def place(self, event: Scored) -> int | None:
        """Its place in the step being trained, if it belongs to that one."""
        self.state.generated[event.group.step] += bool(self.plan.max_redraws)
        self.steps[event.group.step][event.group.position] = event
        return event.group.position if event.group.step == self.state.step else None

    def enter_step(self) -> None:
        pass


class FirstDone(Fixed):
    """A step takes groups as they are scored, and keeps room for those that would grow too old."""

    def __init__(self, plan: Plan, state: State) -> None:
        super().__init__(plan, state)
        frontier = plan.first_step * plan.groups_per_step + len(plan.passed_over)
        self._places = chain(plan.passed_over, count(frontier))
        self._last_steps: dict[GroupId, int] = {}
        self._due: Counter[int] = Counter()
        """The groups that have begun and have no step, by the last one that could take them."""
        self._held: list[Scored] = []

    def opening(self, step: int) -> Iterable[GroupId]:
        places = islice(self._places, self.plan.count(step, Kind.TRAINING))
        return (GroupId(*divmod(place, self.plan.groups_per_step)) for place in places)

    def note_begun(self, group: GroupId) -> None:
        self._last_steps[group] = last = self.state.version + (self.plan.max_age or 0)
        self._due[last] += 1

    def note_generated(self, group: GroupId) -> None:
        """It counts for a step only once that has taken it."""

    def note_dropped(self, group: GroupId) -> int:
        self._forget(group)
        return self.state.step

    def _forget(self, group: GroupId) -> None:
        self._due -= Counter([self._last_steps.pop(group)])

    def place(self, event: Scored) -> int | None:
        members, last = self.steps[self.state.step], self._last_steps[event.group]
        if not self._has_room_for(last):
            self._held.append(event)
            return None
        self._forget(event.group)
        self.state.generated[self.state.step] += 1
        members[len(members)] = event
        return len(members) - 1

    def enter_step(self) -> None:
        held, self._held = self._held, []
        for event in held:
            self.place(event)

    def _has_room_for(self, last: int) -> bool:
        """Whether a place is left in this step that no group with an earlier last step needs."""
        size, step, more_urgent = self.plan.groups_per_step, self.state.step, 0
        if not (room := size - len(self.steps[step])):
            return False
        for due in sorted(due for due in self._due if due < last):
            if (more_urgent := more_urgent + self._due[due]) >= room + size * (due - step):
                return False
        return True
