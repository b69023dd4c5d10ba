"""The coordinator: an event goes in, and commands come out.

Whatever the policy and the order of events, each group of step `t` is generated once, by version
`max(0, t - lag)`, and trained once, at version `t`, before update `t`.

A rank carries out its commands in order, so the coordinator never waits for an update to end:
the next step's work queues behind it.
"""

import math
from collections import Counter

from rankshift.schedule.messages import (
    Command,
    Event,
    Generate,
    Generated,
    GroupId,
    Role,
    Scored,
    Stop,
    Switched,
    Train,
    Trained,
    Update,
)
from rankshift.schedule.policies import Policy
from rankshift.schedule.state import Plan, Rank, State

Orders = list[tuple[int, Command]]


class Coordinator:
    def __init__(self, plan: Plan, policy: Policy) -> None:
        self.plan, self.policy = plan, policy
        self.state = State(plan, plan.first_step, [Rank(index) for index in range(plan.workers)])
        self._settled: Counter[int] = Counter()
        self._completion_tokens: Counter[int] = Counter()
        self._samplers: set[int] = set()

    def start(self) -> Orders:
        for step in range(self.plan.first_step, self.plan.first_step + self.plan.lag + 1):
            self._open(step)
        return self._advance()

    def handle(self, event: Event) -> Orders:
        state = self.state
        match event:
            case Switched(_, seconds):
                state.switch_seconds.add(seconds)
            case Generated(index, groups, seconds):
                state.ranks[index].generating -= len(groups)
                state.generated.update(group.step for group in groups)
                self._note_work(state.ranks[index], Role.ROLLOUT, len(groups), seconds)
            case Scored(group, completion_tokens, train_tokens):
                self._completion_tokens[group.step] += completion_tokens
                if train_tokens:
                    state.ready[group.step].append(event)
                else:
                    self._settled[group.step] += 1
            case Trained(index, groups, seconds):
                state.ranks[index].training -= 1
                self._settled[state.step] += len(groups)
                self._note_work(state.ranks[index], Role.TRAINING, len(groups), seconds)
        return self._advance()

    def _note_work(self, rank: Rank, role: Role, groups: int, seconds: float) -> None:
        self.state.seconds_per_group[role].add(seconds, groups)
        self.state.busy[role] -= rank.is_free

    def _open(self, step: int) -> None:
        if step < self.plan.steps:
            self.state.waiting.extend(GroupId(step, at) for at in range(self.plan.groups_per_step))

    def _advance(self) -> Orders:
        orders: Orders = []
        while self._settled[self.state.step] == self.plan.groups_per_step:
            orders += self._to_all(self._close_step())
        if self.state.step == self.plan.steps:
            return orders + self._to_all(Stop())
        # Free ranks are served first, so that nothing queues on one rank while another idles.
        for rank in sorted(self.state.ranks, key=lambda rank: not rank.is_free):
            if command := self._work_for(rank):
                orders.append((rank.index, command))
        return orders

    def _to_all(self, command: Command) -> Orders:
        return [(index, command) for index in range(self.plan.workers)]

    def _close_step(self) -> Update:
        state, step = self.state, self.state.step
        update = Update(
            step,
            self._completion_tokens.pop(step),
            trainers=tuple(sorted(state.trainers)),
            samplers=tuple(sorted(self._samplers)),
        )
        del self._settled[step], state.generated[step]
        state.ready.pop(step, None)
        state.trainers, self._samplers = set(), set()
        state.step += 1
        self._open(state.step + self.plan.lag)
        return update

    def _work_for(self, rank: Rank) -> Command | None:
        role, was_free = self.policy.role(rank, self.state), rank.is_free
        if role is None or not self.state.backlog(role) or not (was_free or role is rank.role):
            return None
        command = self._generate(rank) if role is Role.ROLLOUT else self._train(rank)
        if command:
            rank.role = role
            self.state.busy[role] += was_free
        return command

    def _generate(self, rank: Rank) -> Generate | None:
        plan, waiting = self.plan, self.state.waiting
        step = waiting[0].step
        version = plan.version_for(step)
        if rank.generating and (plan.fixed_unit or version != rank.version):
            return None
        share = math.ceil(plan.groups_per_step / self.policy.samplers(self.state))
        room = plan.fixed_unit or min(share, plan.max_groups) - rank.generating
        count = min(room, plan.groups_per_step - waiting[0].position)
        if count <= 0:
            return None
        rank.version = version
        rank.generating += count
        self._samplers.add(rank.index)
        return Generate(tuple(waiting.popleft() for _ in range(count)), version)

    def _train(self, rank: Rank) -> Train | None:
        plan, ready = self.plan, self.state.ready[self.state.step]
        # One unit queues ahead, unless a rank that comes free sooner could be left without any.
        if rank.training > (len(ready) >= plan.workers):
            return None
        limit = 1 if plan.fixed_unit else len(ready) // (2 * plan.workers)
        unit = [ready.popleft()]
        tokens = unit[0].train_tokens
        while len(unit) < limit and tokens + ready[0].train_tokens <= plan.micro_batch_tokens:
            tokens += ready[0].train_tokens
            unit.append(ready.popleft())
        rank.training += 1
        self.state.trainers.add(rank.index)
        return Train(tuple(scored.group for scored in unit), self.state.step)
