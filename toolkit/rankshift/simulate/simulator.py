"""Runs the real coordinator on a virtual clock, with ranks that only take time."""

import heapq
import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from rankshift.schedule import messages
from rankshift.schedule.coordinator import Orders
from rankshift.schedule.lockstep import make_coordinator
from rankshift.schedule.messages import Event, Generate, GroupId, Part, Role, Team, Train
from rankshift.schedule.policies import Policy
from rankshift.simulate.batch import Batch, Row
from rankshift.simulate.scenario import GroupShape, Scenario, Steps


@dataclass(frozen=True)
class Outcome:
    wall_seconds: float
    busy_fraction: float
    resizes: int


@dataclass
class _Rank:
    index: int
    batch: Batch
    role: Role | None = None
    team: Team | None = None
    free_at: float = 0.0
    """When its queue of commands ends, and decoding can go on. Its batch stands as of then."""
    speed: float = 1.0
    reported_at: float = 0.0
    revision: int = 0
    rows: Counter[GroupId] = field(default_factory=Counter)
    left: list[Row] = field(default_factory=list)
    """Rows whose turn has ended since its last report."""


def _parts(rows: Iterable[Row]) -> tuple[Part, ...]:
    numbers = defaultdict(list)
    for row in rows:
        numbers[row.group].append(row.number)
    return tuple(Part(group, tuple(each)) for group, each in numbers.items())


class Simulation:
    """An update holds every rank for the same time, so it is counted beside the clock."""

    def __init__(self, scenario: Scenario, steps: Steps, workers: int, policy: Policy) -> None:
        self.coordinator = make_coordinator(plan := scenario.plan(workers), policy)
        self._scenario, self._costs, self._steps = scenario, scenario.costs, steps
        cache = scenario.cache_tokens or math.inf
        self._ranks = [_Rank(index, Batch(self._costs, cache)) for index in range(plan.workers)]
        self._agenda: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order, self._rng = itertools.count(), random.Random(0)
        # Luck belongs to a group and not to a moment, so that every policy meets the same.
        self._luck = {role: [[self._jitter() for _ in step] for step in steps] for role in Role}
        self._tokens: dict[tuple[GroupId, int], int] = {}
        """What each sample holds while it is between two ranks."""
        self._ended: Counter[GroupId] = Counter()
        self._now = self._busy_s = self._updating_s = 0.0
        self._tick_at = math.inf
        self._resizes = 0

    def run(self) -> Outcome:
        plan = self.coordinator.plan
        self._obey(self.coordinator.start())
        while self.coordinator.state.step < plan.steps:
            self._now, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)
        updating_s, resizes = self._updating_s, self._resizes * plan.cell
        wall_s = self._now + updating_s
        return Outcome(wall_s, (self._busy_s / plan.workers + updating_s) / wall_s, resizes)

    def _at(self, time: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._agenda, (time, next(self._order), action, arguments))

    def _tell(self, event: Event) -> None:
        self._obey(self.coordinator.handle(event, self._now))

    def _obey(self, orders: Orders) -> None:
        if self._now >= self._tick_at:
            self._tick_at = math.inf
        if self.coordinator.wake_at < self._tick_at:
            self._tick_at = self.coordinator.wake_at
            self._at(self._tick_at, self._tell, messages.Tick())
        for index, command in orders:
            if isinstance(command, Generate):
                self._generate(self._ranks[index], command.parts)
            elif isinstance(command, Train):
                self._train(self._ranks[index], command)
            elif isinstance(command, messages.Update) and not index:
                plan = self.coordinator.plan
                trainers = len(command.trainers) * plan.cell
                self._updating_s += self._scenario.update_s(plan.ranks, trainers)

    def _jitter(self) -> float:
        sigma = self._costs.jitter
        return self._rng.lognormvariate(-(sigma**2) / 2, sigma) if sigma else 1.0

    def _shape(self, group: GroupId) -> GroupShape:
        return self._steps[group.step][group.position]

    def _become(self, rank: _Rank, role: Role, team: Team | None = None) -> None:
        rank.free_at = max(rank.free_at, self._now + self._costs.message)
        if rank.role and (rank.role, rank.team) != (role, team):
            seconds = self._costs.switch * self._jitter()
            rank.free_at += seconds
            self._resizes += rank.role is not role
            self._at(rank.free_at, self._tell, messages.Switched(rank.index, seconds))
        rank.role, rank.team = role, team

    def _train(self, rank: _Rank, command: Train) -> None:
        if rank.batch:
            self._catch_up(rank)
            rank.revision += 1
            self._report(rank, rank.batch.take_back())
        self._become(rank, Role.TRAINING, command.team)
        luck, cell = self._luck[Role.TRAINING], self.coordinator.plan.cell
        each_s = [
            luck[group.step][group.position] * self._costs.train_s(self._shape(group))
            for group in command.groups
        ]
        seconds = max(sum(each_s[seat::cell]) for seat in range(cell))
        rank.free_at += seconds
        self._busy_s += sum(each_s) / cell
        self._at(rank.free_at, self._tell, messages.Trained(rank.index, command.groups, seconds))

    def _generate(self, rank: _Rank, parts: tuple[Part, ...]) -> None:
        if rank.batch:
            self._catch_up(rank)
        else:
            self._become(rank, Role.ROLLOUT)
            group = max((part.group for part in parts), key=lambda g: max(self._shape(g).lengths))
            rank.speed = self._luck[Role.ROLLOUT][group.step][group.position]
            rank.reported_at = rank.free_at
        for group, numbers in parts:
            shape = self._shape(group)
            prompt = unread = shape.prompt_tokens
            for number in numbers:
                own = self._tokens.pop((group, number), 0)
                end, to_read = prompt + shape.end(number, own), prompt + own if own else unread
                rank.batch.waiting.append(Row(group, number, prompt + own, end, to_read))
                unread = unread if own else 0
            rank.rows[group] += len(numbers)
        self._plan_next_change(rank)

    def _catch_up(self, rank: _Rank) -> None:
        """Decode up to the first moment from now on at which it looks at its mail."""
        if self._now > rank.free_at:
            self._decode(rank, rank.batch.steps_in((self._now - rank.free_at) / rank.speed))

    def _decode(self, rank: _Rank, steps: int) -> None:
        rank.free_at += rank.speed * rank.batch.seconds_for(steps)
        rank.left += rank.batch.decode(steps)

    def _plan_next_change(self, rank: _Rank) -> None:
        rank.revision += 1
        rank.free_at += rank.speed * rank.batch.admit()
        steps = rank.batch.steps_to_next_change()
        end = max(self._now, rank.free_at + rank.speed * rank.batch.seconds_for(steps))
        self._at(end, self._change, rank, steps, rank.revision)

    def _change(self, rank: _Rank, steps: int, revision: int) -> None:
        if revision != rank.revision:
            return
        self._decode(rank, steps)
        if rank.batch:
            self._plan_next_change(rank)
        # As a real rank does: see worker/generation.py.
        counts = Counter(row.group for row in rank.left)
        is_due = any(counts[group] == rank.rows[group] for group in counts)
        is_due |= 4 * len(rank.left) >= self._scenario.rollout.max_sequences
        if is_due or not all(map(self._is_last_turn, rank.left)):
            self._report(rank, [])

    def _is_last_turn(self, row: Row) -> bool:
        shape = self._shape(row.group)
        return row.tokens == shape.prompt_tokens + shape.lengths[row.number]

    def _report(self, rank: _Rank, preempted: list[Row]) -> None:
        ended, paused = list[Row](), list[Row]()
        for row in rank.left:
            (ended if self._is_last_turn(row) else paused).append(row)
        for row in paused + preempted:
            self._tokens[row.group, row.number] = row.tokens - self._shape(row.group).prompt_tokens
        rank.rows -= Counter(row.group for row in rank.left + preempted)
        at = max(self._now, rank.free_at) if preempted else self._now
        seconds, rank.reported_at, rank.left = max(0, at - rank.reported_at), at, []
        self._busy_s += seconds
        reread_s = rank.batch.tokens * self._costs.prompt_token
        parts = _parts(ended), _parts(paused), _parts(preempted)
        self._at(at, self._tell, messages.Generated(rank.index, seconds, *parts, reread_s))
        for row in paused:
            resumed = messages.Resumed(Part(row.group, (row.number,)))
            self._at(at + self._shape(row.group).tool_seconds, self._tell, resumed)
        for row in ended:
            self._ended[row.group] += 1
            if self._ended[row.group] == len((shape := self._shape(row.group)).lengths):
                del self._ended[row.group]
                tokens = sum(shape.lengths)
                work = tokens, shape.informative * (shape.prompt_tokens + tokens)
                self._at(at + shape.score_seconds, self._tell, messages.Scored(row.group, *work))
