"""The coordinator: an event goes in, and commands come out.

Whatever the policy and the order of events, each sample is generated to its end, and each group is
trained once, in the step that its order gives it and at that step's version.

A rank carries out its commands in order, so the coordinator never waits for an update to end:
the next step's work queues behind it.
"""

import math
from bisect import insort
from collections import defaultdict
from statistics import stdev

from rankshift.errors import JobError
from rankshift.schedule import messages
from rankshift.schedule.device_scoring import DeviceScoring
from rankshift.schedule.messages import (
    Command,
    Event,
    GroupId,
    Kind,
    Role,
    Scored,
    Team,
    Train,
    Update,
)
from rankshift.schedule.orders import FirstDone, Fixed
from rankshift.schedule.policies import Policy
from rankshift.schedule.sampling import Sampling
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
        self._order = (FirstDone if plan.is_first_done else Fixed)(plan, self.state)
        self._sampling = Sampling(self.state, self._order, self._samplers_per_step)
        self._device_scoring = DeviceScoring(self.state)
        self._evaluated: defaultdict[int, list[GroupId]] = defaultdict(list)
        self._dropped: defaultdict[int, list[GroupId]] = defaultdict(list)
        self._tokens: dict[GroupId, int] = {}
        """Of the groups that trainers have taken."""
        self._places, self._reward_std = range(0), 0.0
        """The coming update's, among the step's groups."""
        self._delays = self._unsettled = 0
        """The coming update's groups that are neither trained nor known to need no training."""

    def start(self) -> Orders:
        first = self.plan.first_step
        for step in range(first, first + self.plan.lag):
            self._sampling.open(step, Kind.TRAINING)
            if step < first + self.plan.version_lag:
                self._sampling.open(step, Kind.EVALUATION)
        self._enter_step()
        self._enter_update()
        return self._advance()

    def handle(self, event: Event, now: float) -> Orders:
        """`now` is in seconds since `start`, on a clock that is real or simulated."""
        state, rates = self.state, self.state.rates
        state.now = now
        match event:
            case messages.Generated(index):
                self._sampling.note_generated(event)
                return self._advance(state.ranks[index])
            case messages.Trained(index, groups):
                state.ranks[index].training -= 1
                self._unsettled -= len(groups)
                rates.note_trained(event, sum(map(self._tokens.pop, groups)))
                return self._advance(state.ranks[index])
            case messages.Resumed():
                self._sampling.note_resumed(event)
            case messages.Crowded():
                state.is_crowded = True
            case messages.Rewarded(group):
                self._device_scoring.waiting.append(group)
            case Scored(group):
                self._device_scoring.note_scored(group)
                self._sampling.note_scored(group)
                self._take_in(event)
            case messages.Switched(_, seconds):
                rates.switch_s.add(seconds)
        return self._advance()

    def _take_in(self, event: Scored) -> None:
        group, plan = event.group, self.plan
        if group.kind is Kind.EVALUATION:
            self._evaluated[group.step].append(group)
        elif event.is_flat and group.draw < plan.max_redraws:
            self._dropped[self._order.note_dropped(group)].append(group)
            self._sampling.redraw(group)
        else:
            self.state.rates.note_scored(event, self.state.now)
            self.state.untaken_tokens += event.train_tokens
            if (place := self._order.place(event)) is None:
                return
            if plan.needs_whole_step:
                self._enter_update()
            elif place in self._places:
                self._make_ready(event)

    def _make_ready(self, event: Scored) -> None:
        if event.train_tokens:
            # The longest first, so that the trainers finish together.
            insort(self.state.ready, event, key=lambda other: -other.train_tokens)
        else:
            self._unsettled -= 1

    def _enter_step(self) -> None:
        plan, step = self.plan, self.state.step
        self._sampling.open(step + plan.lag, Kind.TRAINING)
        self._sampling.open(step + plan.version_lag, Kind.EVALUATION)
        self._order.enter_step()

    def _enter_update(self) -> None:
        plan, state = self.plan, self.state
        members, count = self._order.steps[state.step], plan.count(state.step, Kind.TRAINING)
        self._unsettled = size = count // plan.parts
        self._places = range(start := state.updates % plan.parts * size, start + size)
        if plan.needs_whole_step:
            if len(members) < count:
                return
            rewards = [reward for event in members.values() for reward in event.rewards]
            self._reward_std = stdev(rewards) if rewards[1:] else 0.0
        for place in members.keys() & self._places:
            self._make_ready(members[place])

    @property
    def _is_last_update(self) -> bool:
        state, plan = self.state, self.plan
        return state.step >= plan.steps or not (state.updates + 1) % plan.updates_per_step

    def _advance(self, reporter: Rank | None = None) -> Orders:
        """Order the updates that are due, and hand out what can be started."""
        state, self.wake_at = self.state, math.inf
        if reporter and reporter.is_free:
            reporter.free_since = state.now
            state.free[reporter.role][reporter.index] = reporter
        orders: Orders = []
        while state.step < self.plan.end and self._update_is_due():
            is_last = self._is_last_update
            orders += self._to_all(self._next_update()) if state.step < self.plan.steps else []
            if is_last:
                orders.append((messages.HUB, self._close_step()))
            self._enter_update()
        if state.step == self.plan.end:
            return orders + self._to_all(messages.Stop())
        orders += [*self._hand_out(reporter), *self._device_scoring.hand_out()]
        self._check_not_starved()
        return orders

    def _check_not_starved(self) -> None:
        state, all_free = self.state, sum(map(len, self.state.free.values())) == self.plan.workers
        is_idle = all_free and not self._sampling.with_helpers
        self._delays = self._delays + 1 if is_idle else 0
        if is_idle and (self.wake_at == math.inf or self._delays > _MOST_DELAYS):
            roles = " and ".join(role for role in Role if state.backlog(role))
            raise JobError(
                f"the policy {self.policy} starves the job: in step {state.step} every rank is "
                f"free, and it recruits none for {roles}."
            )

    def _update_is_due(self) -> bool:
        """The step's last one overwrites the version that its held-out groups are sampled from."""
        step = self.state.step
        is_evaluated = len(self._evaluated.get(step, ())) == self.plan.count(step, Kind.EVALUATION)
        return not self._unsettled and (is_evaluated or not self._is_last_update)

    def _hand_out(self, reporter: Rank | None) -> Orders:
        state, orders = self.state, Orders()
        # Free ranks are served first, so that nothing queues on one rank while another idles.
        served = [reporter] if reporter else []
        while order := self._recruit(Role.ROLLOUT) or self._recruit(Role.TRAINING):
            orders.append(order)
            served.append(state.ranks[order[0]])
        for rank in served:
            # One unit queues ahead, unless a rank that comes free sooner could be left without any.
            has_room = rank.training == 1 and state.backlog(Role.TRAINING) > 2 * self.plan.ranks
            if has_room and self.policy.keeps(rank, state):
                orders.append((rank.index, self._train(rank)))
        return [*orders, *self._sampling.top_up(lambda rank: self.policy.keeps(rank, state))]

    def _to_all(self, command: Command) -> Orders:
        return [(index, command) for index in range(self.plan.workers)]

    def _next_update(self) -> Update:
        state, members, version = self.state, self._order.steps[self.state.step], None
        divisor = max(1, sum(members[place].divisor for place in self._places))
        if self._is_last_update:
            version = state.version = state.version + 1
        ranks = tuple(sorted(state.trainers)), self._sampling.take_samplers()
        state.updates, state.trainers = state.updates + 1, set()
        return Update(state.step, state.updates - 1, version, divisor, *ranks)

    def _close_step(self) -> messages.Close:
        state, step = self.state, self.state.step
        trained = (event.group for _, event in sorted(self._order.steps.pop(step, {}).items()))
        held_out, dropped = (
            sorted(each.pop(step, ())) for each in (self._evaluated, self._dropped)
        )
        close = messages.Close(step, (*trained, *held_out), tuple(dropped))
        del state.generated[step]
        state.step += 1
        self._enter_step()
        return close

    @property
    def _unit_is_filling(self) -> bool:
        """Whether some of a cell would get no group, and more are on their way."""
        state, wanted = self.state, min(self.plan.cell, self._unsettled - len(self._tokens))
        return 0 < len(state.ready) < wanted and (
            self._sampling.with_helpers > 0 or any(rank.generating for rank in state.ranks)
        )

    def _recruit(self, role: Role) -> tuple[int, Command] | None:
        state = self.state
        if role is Role.TRAINING and self._unit_is_filling:
            return None
        if not state.backlog(role) or not (recruit := self.policy.recruit(role, state)):
            return None
        rank, reason, not_before = recruit
        if not_before > state.now:
            self.wake_at = min(self.wake_at, not_before)
            return None
        reason = reason if self._employ(rank, role) else ""
        assign = self._sampling.begin if role is Role.ROLLOUT else self._train
        return rank.index, assign(rank, reason)

    def _employ(self, rank: Rank, role: Role) -> bool:
        """Give a rank a role. Returns whether that is a change of role."""
        state, is_move = self.state, rank.has_worked and rank.role is not role
        state.free[rank.role].pop(rank.index, None)
        state.members[rank.role] -= 1
        state.members[role] += 1
        rank.role, rank.has_worked = role, True
        return is_move

    def _samplers_per_step(self) -> float:
        return self.policy.samplers(self.state)

    def _train(self, rank: Rank, reason: str = "") -> Train:
        # Units shrink as the step runs out, so that the trainers finish together.
        limit = 1 if self.plan.trains_singly else len(self.state.ready) // (4 * self.plan.ranks)
        return self._take_unit(rank, max(1, limit), reason)

    def _take_unit(self, rank: Rank, limit: int, reason: str, team: Team | None = None) -> Train:
        """For each of its ranks: up to `limit` groups that fit a micro-batch, or a larger one."""
        ready, cell, unit = self.state.ready, self.plan.cell, list[GroupId]()
        room, limit = self.plan.micro_batch_tokens * cell, limit * cell
        while ready and len(unit) < limit and (len(unit) < cell or ready[0].train_tokens <= room):
            room -= ready[0].train_tokens
            self.state.untaken_tokens -= ready[0].train_tokens / self.plan.epochs
            self._tokens[ready[0].group] = ready[0].train_tokens
            unit.append(ready.popleft().group)
        rank.training += 1
        self.state.trainers.add(rank.index)
        interim = (
            self.state.updates - 1 if self.state.updates % self.plan.updates_per_step else None
        )
        return Train(tuple(unit), self.state.version, reason, team, interim, self._reward_std)
