"""Runs the real coordinator on a virtual clock, with ranks that only take time."""

import heapq
import itertools
import math
import random
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rankshift.schedule import messages
from rankshift.schedule.coordinator import Orders
from rankshift.schedule.lockstep import make_coordinator
from rankshift.schedule.messages import Event, Generate, GroupId, Role, Team, Train
from rankshift.schedule.policies import Policy
from rankshift.schedule.state import Plan
from rankshift.simulate.scenario import Costs, Steps


@dataclass(frozen=True)
class Outcome:
    wall_seconds: float
    busy_fraction: float
    resizes: int


@dataclass
class _Rank:
    index: int
    role: Role | None = None
    team: Team | None = None
    free_at: float = 0.0
    """When its queue of commands ends, and decoding can go on."""
    batch: dict[GroupId, list[int]] = field(default_factory=dict)
    """Each row's decode steps to go, as of `free_at`."""
    speed: float = 1.0
    reported_at: float = 0.0
    revision: int = 0


class Simulation:
    """An update holds every rank for the same time, so it is counted beside the clock."""

    def __init__(self, plan: Plan, policy: Policy, costs: Costs, steps: Steps) -> None:
        self.coordinator, self._costs, self._steps = make_coordinator(plan, policy), costs, steps
        self._ranks = [_Rank(index) for index in range(plan.workers)]
        self._agenda: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order, self._rng = itertools.count(), random.Random(0)
        # Luck belongs to a group and not to a moment, so that every policy meets the same.
        self._luck = {role: [[self._jitter() for _ in step] for step in steps] for role in Role}
        self._now = self._busy_s = 0.0
        self._tick_at = math.inf
        self._resizes = 0

    def run(self) -> Outcome:
        plan = self.coordinator.plan
        self._obey(self.coordinator.start())
        while self.coordinator.state.step < plan.steps:
            self._now, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)
        updating_s = plan.steps * self._costs.update
        wall_s = self._now + updating_s
        return Outcome(wall_s, (self._busy_s / plan.workers + updating_s) / wall_s, self._resizes)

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
                self._generate(self._ranks[index], command.groups)
            elif isinstance(command, Train):
                self._train(self._ranks[index], command)

    def _jitter(self) -> float:
        sigma = self._costs.jitter
        return self._rng.lognormvariate(-(sigma**2) / 2, sigma)

    def _become(self, rank: _Rank, role: Role, team: Team | None = None) -> None:
        rank.free_at = max(rank.free_at, self._now + self._costs.message)
        if rank.role and (rank.role, rank.team) != (role, team):
            seconds = self._costs.switch * self._jitter()
            rank.free_at += seconds
            self._resizes += rank.role is not role
            self._at(rank.free_at, self._tell, messages.Switched(rank.index, seconds))
        rank.role, rank.team = role, team

    def _train(self, rank: _Rank, command: Train) -> None:
        self._become(rank, Role.TRAINING, command.team)
        groups, luck = command.groups, self._luck[Role.TRAINING]
        seconds = sum(luck[s][at] * self._costs.train_s(self._steps[s][at]) for s, at, _ in groups)
        rank.free_at += seconds
        self._busy_s += seconds
        self._at(rank.free_at, self._tell, messages.Trained(rank.index, groups, seconds))

    def _generate(self, rank: _Rank, groups: tuple[GroupId, ...]) -> None:
        if rank.batch:
            longest = max(map(max, rank.batch.values()))
            until_now = self._now - rank.free_at
            steps = bisect_left(range(longest), until_now, key=lambda n: self._decode_s(rank, n))
            self._decode(rank, steps)
        else:
            self._become(rank, Role.ROLLOUT)
            step, at, _ = max(groups, key=lambda g: max(self._steps[g.step][g.position].lengths))
            rank.speed, rank.reported_at = self._luck[Role.ROLLOUT][step][at], rank.free_at
        for group in groups:
            shape = self._steps[group.step][group.position]
            rank.free_at += rank.speed * self._costs.prompt_token * shape.prompt_tokens
            # Reading the prompt gives each sample its first token.
            rank.batch[group] = [length - 1 for length in shape.lengths]
        self._plan_next_end(rank)

    def _decode_s(self, rank: _Rank, steps: int) -> float:
        rows = sum(n if n < steps else steps for left in rank.batch.values() for n in left)
        return rank.speed * (steps * self._costs.decode_step + rows * self._costs.decode_row)

    def _decode(self, rank: _Rank, steps: int) -> None:
        rank.free_at += self._decode_s(rank, steps)
        for left in rank.batch.values():
            left[:] = [n - steps if n > steps else 0 for n in left]

    def _plan_next_end(self, rank: _Rank) -> None:
        rank.revision += 1
        if rank.batch:
            steps = min(map(max, rank.batch.values()))
            end = max(self._now, rank.free_at + self._decode_s(rank, steps))
            self._at(end, self._end_groups, rank, steps, rank.revision)

    def _end_groups(self, rank: _Rank, steps: int, revision: int) -> None:
        if revision != rank.revision:
            return
        self._decode(rank, steps)
        ended = tuple(group for group, left in rank.batch.items() if not any(left))
        for group in ended:
            del rank.batch[group]
            shape = self._steps[group.step][group.position]
            tokens = sum(shape.lengths)
            scored = messages.Scored(
                group, tokens, shape.informative * (shape.prompt_tokens + tokens)
            )
            self._at(self._now + shape.score_seconds, self._tell, scored)
        seconds, rank.reported_at = self._now - rank.reported_at, self._now
        self._busy_s += seconds
        self._plan_next_end(rank)
        self._tell(messages.Generated(rank.index, ended, seconds))
