"""The coordinator's books on rollout: which samples wait, and how many a rank gets."""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator

from rankshift.schedule.messages import Generate, Generated, GroupId, Kind, Part, Resumed, Role
from rankshift.schedule.orders import Fixed
from rankshift.schedule.state import Rank, State


class Sampling:
    def __init__(self, state: State, order: Fixed, samplers: Callable[[], float]) -> None:
        """`samplers` says how many ranks share a step's generation."""
        self._state = state
        self._plan = state.plan
        self._order = order
        self._samplers = samplers
        self.off_rank = 0
        """How many samples wait for tools, plus how many groups wait for rewards."""
        self._have_sampled: set[int] = set()
        self._may_have_room: defaultdict[int | None, dict[int, Rank]] = defaultdict(dict)
        """Busy samplers by their version, so that no event has to look at every rank."""

    def open(self, step: int, kind: Kind) -> None:
        """Let a step's groups of this kind begin. They queue behind those of no later step."""
        groups = self._order.opening(step) if kind is Kind.TRAINING else self._held_out(step)
        waiting = self._state.waiting
        for group in groups:
            waiting.insert(bisect_right(waiting, group.step, key=_step), self._whole(group))

    def _held_out(self, step: int) -> Iterator[GroupId]:
        evaluation = self._plan.evaluation
        if not evaluation or not self._plan.count(step, Kind.EVALUATION):
            return
        for source, sizes in enumerate(evaluation.sets):
            for position in range(sizes.groups):
                yield GroupId(step, position, Kind.EVALUATION, source)

    def redraw(self, flat: GroupId) -> None:
        """Queue a new group in the place of a flat one."""
        group = flat._replace(draw=flat.draw + 1)
        self._put_back(self._whole(group))

    def _whole(self, group: GroupId) -> Part:
        return Part(group, tuple(range(self._plan.sizes(group).samples)))

    def take_samplers(self) -> tuple[int, ...]:
        """Return the ranks that have generated since the last call. All may now get more."""
        samplers = tuple(sorted(self._have_sampled))
        self._have_sampled = set()
        self._may_have_room.clear()
        for rank in self._state.ranks:
            self._note_room(rank)
        return samplers

    def note_generated(self, event: Generated) -> None:
        state = self._state
        rank = state.ranks[event.rank]
        left = (*event.ended, *event.paused, *event.preempted)
        rank.generating -= sum(len(part.samples) for part in left)
        rank.reread_s = event.reread_s
        self._note_room(rank)
        for group, samples in event.ended:
            self._note_ended(group, len(samples))
        for part in event.paused:
            self.off_rank += len(part.samples)
            state.rates.note_waiting(part.group, state.now)
        for part in reversed(event.preempted):
            self._put_back(part)
        state.rates.note_generated(event, batch_is_empty=not rank.generating)

    def note_resumed(self, event: Resumed) -> None:
        self.off_rank -= len(event.part.samples) + event.ended
        self._state.rates.note_answered(event.part.group, self._state.now)
        if event.part.samples:
            self._put_back(event.part)
        self._note_ended(event.part.group, event.ended)

    def note_scored(self, group: GroupId) -> None:
        self.off_rank -= 1
        self._state.rates.note_answered(group, self._state.now)

    def begin(self, rank: Rank, reason: str = "") -> Generate:
        """Give a free rank a new batch."""
        first = self._state.waiting[0].group
        rank.version = self._plan.version_for(first.step)
        rank.reread_s = 0.0
        if self._plan.fixed_unit:
            unit = [self._give(rank) for _ in range(self._fixed_unit(first))]
        else:
            unit = [self._give(rank)]
            while self._fits(rank):
                unit.append(self._give(rank))
        self._note_room(rank)
        return self._command(rank, unit, reason)

    def top_up(self, may_go_on: Callable[[Rank], bool]) -> list[tuple[int, Generate]]:
        """Give what still waits to the busy samplers, the least loaded first."""
        waiting = self._state.waiting
        units: defaultdict[int, list[Part]] = defaultdict(list)
        while waiting and not self._plan.fixed_unit:
            version = self._plan.version_for(_step(waiting[0]))
            waiting_before = len(waiting)
            ranks = self._may_have_room[version]
            loads = [(rank.generating, index) for index, rank in ranks.items()]
            heapq.heapify(loads)
            while loads and waiting and self._plan.version_for(_step(waiting[0])) == version:
                _, index = heapq.heappop(loads)
                rank = ranks[index]
                if _is_sampling(rank) and self._fits(rank) and may_go_on(rank):
                    units[rank.index].append(self._give(rank))
                    heapq.heappush(loads, (rank.generating, rank.index))
                else:
                    del ranks[rank.index]
            if len(waiting) == waiting_before:
                break
        orders = []
        for index, unit in units.items():
            orders.append((index, self._command(self._state.ranks[index], unit)))
        return orders

    def _note_room(self, rank: Rank) -> None:
        if _is_sampling(rank):
            self._may_have_room[rank.version][rank.index] = rank

    def _note_ended(self, group: GroupId, samples: int) -> None:
        state = self._state
        state.unfinished[group] -= samples
        if not state.unfinished[group]:
            del state.unfinished[group]
            self.off_rank += 1
            state.rates.note_waiting(group, state.now)
            if group.kind is Kind.TRAINING:
                self._order.note_generated(group)
            else:
                state.generated[group.step] += 1

    def _put_back(self, part: Part) -> None:
        """Queue a part ahead of its step's new groups, and behind those of older steps."""
        waiting = self._state.waiting
        waiting.insert(bisect_left(waiting, _step(part), key=_step), part)

    def _fixed_unit(self, first: GroupId) -> int:
        """How many parts, from `first` on, make a batch where samples must be the same bits."""
        # Tools and rewards answer in any order, so a later turn or a redraw shares no batch.
        if first in self._state.unfinished or first.draw:
            return 1
        groups, most, _ = self._plan.sizes(first)
        return min(most, groups - first.position)

    def _fits(self, rank: Rank) -> bool:
        """Whether the next waiting part can join this rank's batch."""
        plan = self._plan
        waiting = self._state.waiting
        if not waiting or plan.version_for(_step(waiting[0])) != rank.version:
            return False
        groups, most, samples = plan.sizes(waiting[0].group)
        # In first_done order all steps in flight share the same ranks.
        groups *= 1 + plan.lag - plan.version_lag
        share = min(math.ceil(groups / self._samplers()), most)
        return rank.generating + len(waiting[0].samples) <= share * samples

    def _give(self, rank: Rank) -> Part:
        """Take the next waiting part off the queue, and count it as this rank's."""
        state = self._state
        part = state.waiting.popleft()
        if part.group not in state.unfinished:
            state.unfinished[part.group] = len(part.samples)
            if part.group.kind is Kind.TRAINING:
                self._order.note_begun(part.group)
                state.rates.note_started(part.group.step, state.now)
        rank.generating += len(part.samples)
        return part

    def _command(self, rank: Rank, unit: list[Part], reason: str = "") -> Generate:
        self._have_sampled.add(rank.index)
        version = self._state.version if rank.version is None else rank.version
        return Generate(tuple(unit), version, reason)


def _step(part: Part) -> int:
    return part.group.step


def _is_sampling(rank: Rank) -> bool:
    return rank.role is Role.ROLLOUT and rank.generating > 0
