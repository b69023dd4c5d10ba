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
    """One simulated run.

    An update holds every rank for the same time, so it is counted beside the clock.
    """

    def __init__(self, scenario: Scenario, steps: Steps, workers: int, policy: Policy) -> None:
        plan = scenario.plan(workers)
        self.coordinator = make_coordinator(plan, policy)
        self._scenario = scenario
        self._costs = scenario.costs
        self._steps = steps
        cache = scenario.cache_tokens or math.inf
        self._ranks = [_Rank(index, Batch(self._costs, cache)) for index in range(plan.workers)]
        self._agenda: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        """A heap of what is yet to happen: its time, a tie-breaker, an action and its arguments."""
        self._order = itertools.count()
        self._rng = random.Random(0)
        # Luck belongs to a group and not to a moment, so that every policy meets the same.
        self._luck = {role: self._draw_luck() for role in Role}
        self._tokens: dict[tuple[GroupId, int], int] = {}
        """The tokens that each sample has generated, while it is between two ranks."""
        self._ended: Counter[GroupId] = Counter()
        self._now = 0.0
        self._busy_s = 0.0
        self._updating_s = 0.0
        self._tick_at = math.inf
        self._resizes = 0

    def run(self) -> Outcome:
        plan = self.coordinator.plan
        self._obey(self.coordinator.start())
        while self.coordinator.state.step < plan.steps:
            self._now, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)
        wall_s = self._now + self._updating_s
        busy_s = self._busy_s / plan.workers + self._updating_s
        return Outcome(wall_s, busy_s / wall_s, self._resizes * plan.cell)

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
            elif isinstance(command, messages.Update) and index == 0:
                plan = self.coordinator.plan
                trainers = len(command.trainers) * plan.cell
                self._updating_s += self._scenario.update_s(plan.ranks, trainers)

    def _draw_luck(self) -> list[list[float]]:
        """A factor on each group's time, by its step and its position."""
        luck = []
        for groups in self._steps:
            luck.append([self._jitter() for _ in groups])
        return luck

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
            if rank.role is not role:
                self._resizes += 1
            self._at(rank.free_at, self._tell, messages.Switched(rank.index, seconds))
        rank.role = role
        rank.team = team

    def _train(self, rank: _Rank, command: Train) -> None:
        if rank.batch:
            self._catch_up(rank)
            rank.revision += 1
            self._report(rank, rank.batch.preempt())
        self._become(rank, Role.TRAINING, command.team)
        luck = self._luck[Role.TRAINING]
        cell = self.coordinator.plan.cell
        each_s = [
            luck[group.step][group.position] * self._costs.train_s(self._shape(group))
            for group in command.groups
        ]
        # The groups are dealt out to the cell's ranks, and the slowest of those sets the time.
        seconds = max(sum(each_s[member::cell]) for member in range(cell))
        rank.free_at += seconds
        self._busy_s += sum(each_s) / cell
        self._at(rank.free_at, self._tell, messages.Trained(rank.index, command.groups, seconds))

    def _generate(self, rank: _Rank, parts: tuple[Part, ...]) -> None:
        if rank.batch:
            self._catch_up(rank)
        else:
            self._become(rank, Role.ROLLOUT)
            groups = (part.group for part in parts)
            longest = max(groups, key=lambda group: max(self._shape(group).lengths))
            rank.speed = self._luck[Role.ROLLOUT][longest.step][longest.position]
            rank.reported_at = rank.free_at
        for group, numbers in parts:
            shape = self._shape(group)
            prompt = shape.prompt_tokens
            unread_prompt = prompt
            for number in numbers:
                generated = self._tokens.pop((group, number), 0)
                if generated:
                    to_read = prompt + generated
                else:
                    # New samples share one reading of their prompt.
                    to_read = unread_prompt
                    unread_prompt = 0
                end = prompt + shape.end(number, generated)
                rank.batch.waiting.append(Row(group, number, prompt + generated, end, to_read))
            rank.rows[group] += len(numbers)
        self._plan_next_change(rank)

    def _catch_up(self, rank: _Rank) -> None:
        """Decode up to the first moment from now on at which the rank looks at its mail."""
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
        # It reports when a real rank would: see worker/generation.py.
        counts = Counter(row.group for row in rank.left)
        a_group_has_left = any(counts[group] == rank.rows[group] for group in counts)
        many_have_left = 4 * len(rank.left) >= self._scenario.rollout.max_sequences
        if a_group_has_left or many_have_left or not all(map(self._is_last_turn, rank.left)):
            self._report(rank, [])

    def _is_last_turn(self, row: Row) -> bool:
        shape = self._shape(row.group)
        return row.tokens == shape.prompt_tokens + shape.lengths[row.number]

    def _report(self, rank: _Rank, preempted: list[Row]) -> None:
        """Tell the coordinator of the rows that have left a rank's batch."""
        ended = []
        paused = []
        for row in rank.left:
            if self._is_last_turn(row):
                ended.append(row)
            else:
                paused.append(row)
        for row in paused + preempted:
            self._tokens[row.group, row.number] = row.tokens - self._shape(row.group).prompt_tokens
        rank.rows -= Counter(row.group for row in rank.left + preempted)
        at = max(self._now, rank.free_at) if preempted else self._now
        seconds = max(0, at - rank.reported_at)
        rank.reported_at = at
        rank.left = []
        self._busy_s += seconds
        reread_s = rank.batch.tokens * self._costs.prompt_token
        generated = messages.Generated(
            rank.index, seconds, _parts(ended), _parts(paused), _parts(preempted), reread_s
        )
        self._at(at, self._tell, generated)
        for row in paused:
            resumed = messages.Resumed(Part(row.group, (row.number,)))
            self._at(at + self._shape(row.group).tool_seconds, self._tell, resumed)
        for row in ended:
            self._ended[row.group] += 1
            if self._ended[row.group] == len(self._shape(row.group).lengths):
                del self._ended[row.group]
                self._score(row.group, at)

    def _score(self, group: GroupId, ended_at: float) -> None:
        shape = self._shape(group)
        tokens = sum(shape.lengths)
        train_tokens = shape.prompt_tokens + tokens if shape.informative else 0
        scored = messages.Scored(group, divisor=tokens, train_tokens=train_tokens)
        self._at(ended_at + shape.score_seconds, self._tell, scored)
