"""The coordinator's books on rollout: which samples wait, and how many an engine gets."""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from rankshift.schedule.messages import Generate, Generated, GroupId, Kind, Part, Resumed, Role
from rankshift.schedule.orders import Fixed
from rankshift.schedule.state import Engine, Rank, State


class Sampling:
    def __init__(self, state: State, order: Fixed, samplers: Callable[[], float]) -> None:
        """`samplers` says how many cells share a step's generation."""
        self._state = state
        self._plan = state.plan
        self._order = order
        self._samplers = samplers
        self.off_rank = 0
        """How many samples wait for tools, plus how many groups wait for rewards."""
        self.generating = 0
        """How many samples the engines have been sent, and have not reported."""
        self._have_sampled: set[int] = set()
        self._may_have_room: defaultdict[int | None, dict[int, Engine]] = defaultdict(dict)
        """Busy engines by their version, so that no event has to look at every one."""
        self._idle = {engine.index: engine for engine in state.engines if not engine.cell}
        """Engines without samples that no policy will recruit: spare, or in a busy cell."""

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
        """Return the engines that have generated since the last call. All may now get more."""
        samplers = tuple(sorted(self._have_sampled))
        self._have_sampled = set()
        self._may_have_room.clear()
        for engine in self._state.engines:
            self._note_room(engine)
        return samplers

    def note_generated(self, event: Generated) -> None:
        state = self._state
        engine = state.engines[event.rank]
        left = (*event.ended, *event.paused, *event.preempted)
        self._count(engine, -sum(len(part.samples) for part in left))
        self._note_reread(engine, event.reread_s)
        self._note_room(engine)
        for group, samples in event.ended:
            self._note_ended(group, len(samples))
        for part in event.paused:
            self.off_rank += len(part.samples)
            state.rates.note_waiting(part.group, state.now)
        for part in reversed(event.preempted):
            self._put_back(part)
        state.rates.note_generated(event, batch_is_empty=not engine.generating)

    def note_resumed(self, event: Resumed) -> None:
        self.off_rank -= len(event.part.samples) + event.ended
        self._state.rates.note_answered(event.part.group, self._state.now)
        if event.part.samples:
            self._put_back(event.part)
        self._note_ended(event.part.group, event.ended)

    def note_scored(self, group: GroupId) -> None:
        self.off_rank -= 1
        self._state.rates.note_answered(group, self._state.now)

    def take_to_read(self) -> tuple[GroupId, ...]:
        """Take all waiting groups, in a supervised run. They count as generated at once."""
        state = self._state
        groups = tuple(part.group for part in state.waiting)
        state.waiting.clear()
        for group in groups:
            state.generated[group.step] += 1
            state.rates.note_started(group.step, state.now)
        self.off_rank += len(groups)
        return groups

    def begin(self, engines: list[Engine]) -> list[tuple[int, Generate]]:
        """Give idle engines new batches, as equal as can be. Some may be left without."""
        waiting = self._state.waiting
        units: dict[int, list[Part]] = {}
        for engine in engines:
            if not waiting:
                break
            first = waiting[0].group
            engine.version = self._plan.version_for(first.step)
            self._note_reread(engine, 0.0)
            count = self._fixed_unit(first) if self._plan.fixed_unit else 1
            units[engine.index] = [self._give(engine) for _ in range(count)]
        turns = deque(() if self._plan.fixed_unit else engines[: len(units)])
        while turns:
            engine = turns.popleft()
            if self._fits(engine):
                units[engine.index].append(self._give(engine))
                turns.append(engine)
        for engine in engines:
            self._note_room(engine)
        return self._commands(units)

    def refill(self, may_go_on: Callable[[Rank], bool]) -> list[tuple[int, Generate]]:
        """Give new batches to the idle engines of busy samplers, and to those of spare ranks."""
        if not self._state.waiting:
            return []
        engines = []
        for engine in list(self._idle.values()):
            cell = engine.cell
            if cell and (cell.is_free or cell.role is Role.TRAINING):
                del self._idle[engine.index]
            elif not cell or may_go_on(cell):
                engines.append(engine)
                if len(engines) == len(self._state.waiting):
                    break
        return self.begin(engines)

    def top_up(self, may_go_on: Callable[[Rank], bool]) -> list[tuple[int, Generate]]:
        """Give what still waits to the busy engines, the least loaded first."""
        waiting = self._state.waiting
        units: defaultdict[int, list[Part]] = defaultdict(list)
        while waiting and not self._plan.fixed_unit:
            version = self._plan.version_for(_step(waiting[0]))
            waiting_before = len(waiting)
            engines = self._may_have_room[version]
            loads = [(engine.generating, index) for index, engine in engines.items()]
            heapq.heapify(loads)
            while loads and waiting and self._plan.version_for(_step(waiting[0])) == version:
                _, index = heapq.heappop(loads)
                engine = engines[index]
                has_room = _is_sampling(engine) and self._fits(engine)
                if has_room and (not engine.cell or may_go_on(engine.cell)):
                    units[index].append(self._give(engine))
                    heapq.heappush(loads, (engine.generating, index))
                else:
                    del engines[index]
            if len(waiting) == waiting_before:
                break
        return self._commands(units)

    def _note_room(self, engine: Engine) -> None:
        if _is_sampling(engine):
            self._may_have_room[engine.version][engine.index] = engine
            self._idle.pop(engine.index, None)
        elif engine.role is Role.ROLLOUT:
            self._idle[engine.index] = engine

    def _note_reread(self, engine: Engine, seconds: float) -> None:
        engine.reread_s = seconds
        if engine.cell:
            engines = self._state.engines_of(engine.cell)
            engine.cell.reread_s = sum(each.reread_s for each in engines) / len(engines)

    def _count(self, engine: Engine, samples: int) -> None:
        """Add samples to those that an engine holds."""
        self.generating += samples
        engine.generating += samples
        if engine.cell:
            engine.cell.generating += samples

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

    def _fits(self, engine: Engine) -> bool:
        """Whether the next waiting part can join this engine's batch."""
        plan = self._plan
        waiting = self._state.waiting
        if not waiting or plan.version_for(_step(waiting[0])) != engine.version:
            return False
        groups, most, samples = plan.sizes(waiting[0].group)
        # In first_done order all steps in flight share the same ranks.
        groups *= 1 + plan.lag - plan.version_lag
        engines = self._samplers() * plan.cells.engines_per_cell + plan.cells.spare_engines
        share = min(math.ceil(groups / engines), most)
        return engine.generating + len(waiting[0].samples) <= share * samples

    def _give(self, engine: Engine) -> Part:
        """Take the next waiting part off the queue, and count it as this engine's."""
        state = self._state
        part = state.waiting.popleft()
        if part.group not in state.unfinished:
            state.unfinished[part.group] = len(part.samples)
            if part.group.kind is Kind.TRAINING:
                self._order.note_begun(part.group)
                state.rates.note_started(part.group.step, state.now)
        self._count(engine, len(part.samples))
        return part

    def _commands(self, units: dict[int, list[Part]]) -> list[tuple[int, Generate]]:
        """Make the commands that send each engine its parts."""
        state = self._state
        self._have_sampled.update(units)
        orders = []
        for index, unit in units.items():
            pinned = state.engines[index].version
            version = state.version if pinned is None else pinned
            orders.append((index, Generate(tuple(unit), version)))
        return orders


def _step(part: Part) -> int:
    return part.group.step


def _is_sampling(engine: Engine) -> bool:
    return engine.role is Role.ROLLOUT and engine.generating > 0
