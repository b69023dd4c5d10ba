"""The coordinator: an event goes in, and commands come out.

Whatever the policy and the order of events, each group of step `t` is generated once, by version
`max(0, t - lag)`, and trained once, at version `t`, before update `t`.

A rank carries out its commands in order, so the coordinator never waits for an update to end:
the next step's work queues behind it. No event makes it look at every rank, but for an update.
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
        self.state = State(plan, [policy.first_role(index, plan) for index in range(plan.workers)])
        self.wake_at = math.inf
        """When it wants a Tick, if no other event comes first."""
        self._settled: Counter[int] = Counter()
        self._completion_tokens: Counter[int] = Counter()
        self._samplers: set[int] = set()

    def start(self) -> Orders:
        for step in range(self.plan.first_step, self.plan.first_step + self.plan.lag + 1):
            self._open(step)
        return self._advance()

    def handle(self, event: Event, now: float) -> Orders:
        """`now` is in seconds since `start`, on a clock that is real or simulated."""
        state, rates = self.state, self.state.rates
        state.now = now
        match event:
            case Generated(index, groups):
                state.ranks[index].generating -= len(groups)
                state.generated.update(group.step for group in groups)
                rates.note_generated(event, now, state.ranks[index].is_free)
                return self._advance(state.ranks[index])
            case Trained(index, groups):
                state.ranks[index].training -= 1
                self._settled[state.step] += len(groups)
                rates.note_trained(event)
                return self._advance(state.ranks[index])
            case Scored(group, completion_tokens, train_tokens):
                self._completion_tokens[group.step] += completion_tokens
                if train_tokens:
                    state.ready[group.step].append(event)
                else:
                    self._settled[group.step] += 1
                rates.note_scored(event, now)
            case Switched(_, seconds):
                rates.switch_s.add(seconds)
        return self._advance()

    def _open(self, step: int) -> None:
        if step < self.plan.steps:
            self.state.waiting.extend(GroupId(step, at) for at in range(self.plan.groups_per_step))

    def _advance(self, reporter: Rank | None = None) -> Orders:
        """Close the steps that are complete, and hand out what can be started."""
        state, self.wake_at = self.state, math.inf
        if reporter and reporter.is_free:
            reporter.free_since = state.now
            state.free[reporter.role][reporter.index] = reporter
        orders: Orders = []
        while self._step_is_complete():
            orders += self._to_all(self._close_step())
        if state.step == self.plan.steps:
            return orders + self._to_all(Stop())
        return orders + self._hand_out(reporter)

    def _step_is_complete(self) -> bool:
        return self._settled[self.state.step] == self.plan.groups_per_step

    def _hand_out(self, reporter: Rank | None) -> Orders:
        state, orders = self.state, Orders()
        # Free ranks are served first, so that nothing queues on one rank while another idles.
        served = [reporter] if reporter else []
        while order := self._recruit(Role.ROLLOUT) or self._recruit(Role.TRAINING):
            orders.append(order)
            served.append(state.ranks[order[0]])
        for rank in served:
            if self._has_room(rank) and self.policy.keeps(rank, state):
                orders.append((rank.index, self._assign(rank)))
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

    def _recruit(self, role: Role) -> tuple[int, Command] | None:
        state = self.state
        if not state.backlog(role) or not (recruit := self.policy.recruit(role, state)):
            return None
        rank, reason, not_before = recruit
        if not_before > state.now:
            self.wake_at = min(self.wake_at, not_before)
            return None
        is_move = self._employ(rank, role)
        return rank.index, self._assign(rank, reason if is_move else "")

    def _employ(self, rank: Rank, role: Role) -> bool:
        """Give a free rank a role. Returns whether that is a change of role."""
        state, is_move = self.state, rank.has_worked and rank.role is not role
        del state.free[rank.role][rank.index]
        state.members[rank.role] -= 1
        state.members[role] += 1
        rank.role, rank.has_worked = role, True
        return is_move

    def _has_room(self, rank: Rank) -> bool:
        """Whether more work of its role can go to a busy rank."""
        plan, state = self.plan, self.state
        if rank.training:
            # One unit queues ahead, unless a rank that comes free sooner could be left without any.
            return rank.training == 1 and state.backlog(Role.TRAINING) > 2 * plan.workers
        return (
            bool(rank.generating and state.waiting and not plan.fixed_unit)
            and plan.version_for(state.waiting[0].step) == rank.version
            and rank.generating < self._share()
        )

    def _share(self) -> int:
        """How many groups a rank decodes at once."""
        share = math.ceil(self.plan.groups_per_step / self._samplers_per_step())
        return min(share, self.plan.max_groups)

    def _samplers_per_step(self) -> float:
        return self.policy.samplers(self.state)

    def _assign(self, rank: Rank, reason: str = "") -> Command:
        if rank.role is Role.ROLLOUT:
            return self._generate(rank, reason)
        return self._train(rank, reason)

    def _generate(self, rank: Rank, reason: str) -> Generate:
        plan, waiting = self.plan, self.state.waiting
        room = plan.fixed_unit or self._share() - rank.generating
        count = min(room, plan.groups_per_step - waiting[0].position)
        rank.version = plan.version_for(waiting[0].step)
        rank.generating += count
        self.state.rates.note_started(waiting[0].step, self.state.now)
        self._samplers.add(rank.index)
        return Generate(tuple(waiting.popleft() for _ in range(count)), rank.version, reason)

    def _train(self, rank: Rank, reason: str) -> Train:
        plan, ready = self.plan, self.state.ready[self.state.step]
        # Units shrink as the step runs out, so that the trainers finish together.
        limit = 1 if plan.fixed_unit else len(ready) // (4 * plan.workers)
        return Train(self._take_unit(rank, max(1, limit)), self.state.step, reason)

    def _take_unit(self, rank: Rank, limit: int) -> tuple[GroupId, ...]:
        """Up to `limit` ready groups that fit one micro-batch, or one that is larger."""
        ready, room = self.state.ready[self.state.step], self.plan.micro_batch_tokens
        unit: list[GroupId] = []
        while ready and len(unit) < limit and (not unit or ready[0].train_tokens <= room):
            room -= ready[0].train_tokens
            unit.append(ready.popleft().group)
        rank.training += 1
        self.state.trainers.add(rank.index)
        return tuple(unit)
