"""The coordinator: an event goes in, and commands come out.

Whatever the policy and the order of events, each group of step `t` is generated once, by version
`max(0, t - lag)` in all its turns, and trained once, at version `t`, before update `t`.

A rank carries out its commands in order, so the coordinator never waits for an update to end:
the next step's work queues behind it. No event makes it look at every rank, but for an update.
"""

import math
from bisect import bisect_left
from collections import Counter
from itertools import islice, takewhile

from rankshift.errors import JobError
from rankshift.schedule import messages
from rankshift.schedule.messages import Command, Event, Generate, GroupId, Kind, Role, Train, Update
from rankshift.schedule.policies import Policy
from rankshift.schedule.state import Plan, Rank, State

Orders = list[tuple[int, Command]]
# How often in a row a policy may put off all work while none is under way.
_MOST_DELAYS = 100


class Coordinator:
    def __init__(self, plan: Plan, policy: Policy) -> None:
        self.plan, self.policy = plan, policy
        self.state = State(plan, [policy.first_role(index, plan) for index in range(plan.workers)])
        self.wake_at = math.inf
        """When it wants a Tick, if no other event comes first."""
        self._settled: Counter[int] = Counter()
        self._divisors: Counter[int] = Counter()
        self._samplers: set[int] = set()
        self._with_helpers = self._delays = 0

    def start(self) -> Orders:
        for step in range(self.plan.first_step, self.plan.first_step + self.plan.lag + 1):
            self._open(step)
        return self._advance()

    def handle(self, event: Event, now: float) -> Orders:
        """`now` is in seconds since `start`, on a clock that is real or simulated."""
        state, rates = self.state, self.state.rates
        state.now = now
        match event:
            case messages.Generated(index, groups, _, paused):
                state.ranks[index].generating -= len(groups)
                self._with_helpers += len(groups)
                state.paused.update(paused)
                state.generated.update(group.step for group in groups if group not in paused)
                rates.note_generated(event, now, state.ranks[index].is_free)
                return self._advance(state.ranks[index])
            case messages.Trained(index, groups):
                state.ranks[index].training -= 1
                self._settled[state.step] += len(groups)
                rates.note_trained(event)
                return self._advance(state.ranks[index])
            case messages.Resumed(group):
                self._with_helpers -= 1
                # It goes before its step's new groups, and an older step before both.
                place = bisect_left(state.waiting, group.step, key=lambda other: other.step)
                state.waiting.insert(place, group)
                rates.note_wait(group, now)
            case messages.Scored(group, divisor, train_tokens):
                self._with_helpers -= 1
                if group in state.paused:
                    state.paused.remove(group)
                    state.generated[group.step] += 1
                self._divisors[group.step] += divisor
                if train_tokens:
                    state.ready[group.step].append(event)
                else:
                    self._settled[group.step] += 1
                rates.note_wait(group, now)
                if group.kind is Kind.TRAINING:
                    rates.note_scored(event, now)
            case messages.Switched(_, seconds):
                rates.switch_s.add(seconds)
        return self._advance()

    def _open(self, step: int) -> None:
        for kind in Kind:
            positions = range(self.plan.count(step, kind))
            self.state.waiting.extend(GroupId(step, at, kind) for at in positions)

    def _advance(self, reporter: Rank | None = None) -> Orders:
        """Close the steps that are complete, and hand out what can be started."""
        state, self.wake_at = self.state, math.inf
        if reporter and reporter.is_free:
            reporter.free_since = state.now
            state.free[reporter.role][reporter.index] = reporter
        orders: Orders = []
        while state.step < self.plan.end and self._step_is_complete():
            orders += self._to_all(self._next_update()) if state.step < self.plan.steps else []
            self._close_step()
        if state.step == self.plan.end:
            return orders + self._to_all(messages.Stop())
        orders += self._hand_out(reporter)
        self._check_not_starved()
        return orders

    def _check_not_starved(self) -> None:
        state = self.state
        is_idle = sum(map(len, state.free.values())) == self.plan.workers and not self._with_helpers
        self._delays = self._delays + 1 if is_idle else 0
        if is_idle and (self.wake_at == math.inf or self._delays > _MOST_DELAYS):
            roles = " and ".join(role for role in Role if state.backlog(role))
            raise JobError(
                f"the policy {self.policy} starves the job: in step {state.step} every rank is "
                f"free, and it recruits none for {roles}."
            )

    def _step_is_complete(self) -> bool:
        return self._settled[self.state.step] == self.plan.size(self.state.step)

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

    def _next_update(self) -> Update:
        state, divisor = self.state, max(1, self._divisors[self.state.step])
        state.updates += 1
        state.version += 1
        ranks = tuple(sorted(state.trainers)), tuple(sorted(self._samplers))
        return Update(state.step, state.updates - 1, state.version, divisor, *ranks)

    def _close_step(self) -> None:
        state, step = self.state, self.state.step
        del self._settled[step], self._divisors[step], state.generated[step]
        state.ready.pop(step, None)
        state.trainers, self._samplers = set(), set()
        state.step += 1
        self._open(state.step + self.plan.lag)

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
        """How many groups like the next one a rank decodes at once."""
        plan, samplers = self.plan, self._samplers_per_step()
        if plan.evaluation and self.state.waiting[0].kind is Kind.EVALUATION:
            return min(math.ceil(plan.evaluation.groups / samplers), plan.evaluation.max_groups)
        return min(math.ceil(plan.groups_per_step / samplers), plan.max_groups)

    def _samplers_per_step(self) -> float:
        return self.policy.samplers(self.state)

    def _assign(self, rank: Rank, reason: str = "") -> Command:
        if rank.role is Role.ROLLOUT:
            return self._generate(rank, reason)
        return self._train(rank, reason)

    def _generate(self, rank: Rank, reason: str) -> Generate:
        plan, state = self.plan, self.state
        room = self._fixed_unit() if plan.fixed_unit else self._share() - rank.generating
        first = state.waiting[0]
        alike = (first.step, first.kind)
        unit = tuple(takewhile(lambda g: (g.step, g.kind) == alike, islice(state.waiting, room)))
        for _ in unit:
            state.paused.discard(state.waiting.popleft())
        rank.version = plan.version_for(first.step)
        rank.generating += len(unit)
        if first.kind is Kind.TRAINING:
            state.rates.note_started(first.step, state.now)
        self._samplers.add(rank.index)
        return Generate(unit, rank.version, reason)

    def _fixed_unit(self) -> int:
        """Tools answer in any order, so for the same bits a later turn shares no batch."""
        plan, first = self.plan, self.state.waiting[0]
        assert plan.fixed_unit
        if first in self.state.paused:
            return 1
        if plan.evaluation and first.kind is Kind.EVALUATION:
            return plan.evaluation.max_groups
        return plan.fixed_unit

    def _train(self, rank: Rank, reason: str) -> Train:
        plan, ready = self.plan, self.state.ready[self.state.step]
        # Units shrink as the step runs out, so that the trainers finish together.
        limit = 1 if plan.fixed_unit else len(ready) // (4 * plan.workers)
        return Train(self._take_unit(rank, max(1, limit)), self.state.version, reason)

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
