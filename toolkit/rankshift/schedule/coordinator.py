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
        self.plan = plan
        self.policy = policy
        roles = [policy.first_role(index, plan) for index in range(plan.workers)]
        self.state = State(plan, roles)
        self.wake_at = math.inf
        """When the coordinator wants a Tick, if no other event comes first."""
        order_class = FirstDone if plan.is_first_done else Fixed
        self._order = order_class(plan, self.state)
        self._sampling = Sampling(self.state, self._order, self._samplers_per_step)
        self._device_scoring = DeviceScoring(self.state)
        self._evaluated: defaultdict[int, list[GroupId]] = defaultdict(list)
        self._dropped: defaultdict[int, list[GroupId]] = defaultdict(list)
        self._tokens: dict[GroupId, int] = {}
        """The tokens to train in each group that a trainer has taken and not yet reported."""
        self._places = range(0)
        """The places, among the step's groups, of those that the coming update trains."""
        self._reward_std = 0.0
        self._unsettled = 0
        """The coming update's groups that are neither trained nor known to need no training."""
        self._delays = 0
        """How often in a row the policy has put off all work while none was under way."""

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
        """Take in an event, and return the commands that follow from it.

        `now` is in seconds since `start`, on a clock that is real or simulated.
        """
        state = self.state
        state.now = now
        match event:
            case messages.Generated(index):
                self._sampling.note_generated(event)
                return self._advance(state.ranks[index])
            case messages.Trained(index, groups):
                state.ranks[index].training -= 1
                self._unsettled -= len(groups)
                tokens = sum(map(self._tokens.pop, groups))
                state.rates.note_trained(event, tokens)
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
                state.rates.switch_s.add(seconds)
        return self._advance()

    def _take_in(self, event: Scored) -> None:
        """File a scored group: as evaluated, as dropped, or in a step to be trained."""
        group = event.group
        plan = self.plan
        if group.kind is Kind.EVALUATION:
            self._evaluated[group.step].append(group)
        elif event.is_flat and group.draw < plan.max_redraws:
            step = self._order.note_dropped(group)
            self._dropped[step].append(group)
            self._sampling.redraw(group)
        else:
            self.state.rates.note_scored(event, self.state.now)
            self.state.untaken_tokens += event.train_tokens
            place = self._order.place(event)
            if place is None:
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
        step = self.state.step
        self._sampling.open(step + self.plan.lag, Kind.TRAINING)
        self._sampling.open(step + self.plan.version_lag, Kind.EVALUATION)
        self._order.enter_step()

    def _enter_update(self) -> None:
        """Find the coming update's places in the step, and offer the groups that are there."""
        plan = self.plan
        state = self.state
        members = self._order.steps[state.step]
        count = plan.count(state.step, Kind.TRAINING)
        size = count // plan.parts
        start = (state.updates % plan.parts) * size
        self._unsettled = size
        self._places = range(start, start + size)
        if plan.needs_whole_step:
            if len(members) < count:
                return
            rewards = [reward for event in members.values() for reward in event.rewards]
            self._reward_std = stdev(rewards) if len(rewards) > 1 else 0.0
        for place in members.keys() & self._places:
            self._make_ready(members[place])

    @property
    def _is_last_update(self) -> bool:
        """Whether the coming update ends its step."""
        if self.state.step >= self.plan.steps:
            return True
        return (self.state.updates + 1) % self.plan.updates_per_step == 0

    def _advance(self, reporter: Rank | None = None) -> Orders:
        """Order the updates that are due, and hand out what can be started."""
        state = self.state
        self.wake_at = math.inf
        if reporter and reporter.is_free:
            reporter.free_since = state.now
            state.free[reporter.role][reporter.index] = reporter
        orders: Orders = []
        while state.step < self.plan.end and self._update_is_due():
            is_last = self._is_last_update
            if state.step < self.plan.steps:
                orders += self._to_all(self._next_update())
            if is_last:
                orders.append((messages.HUB, self._close_step()))
            self._enter_update()
        if state.step == self.plan.end:
            return orders + self._to_all(messages.Stop())
        orders += self._hand_out(reporter)
        orders += self._device_scoring.hand_out()
        self._check_not_starved()
        return orders

    def _check_not_starved(self) -> None:
        state = self.state
        free_ranks = sum(map(len, state.free.values()))
        if free_ranks != self.plan.workers or self._sampling.off_rank:
            self._delays = 0
            return
        self._delays += 1
        if self.wake_at == math.inf or self._delays > _MOST_DELAYS:
            roles = " and ".join(role for role in Role if state.backlog(role))
            raise JobError(
                f"the policy {self.policy} starves the job: in step {state.step} every rank is "
                f"free, and it recruits none for {roles}."
            )

    def _update_is_due(self) -> bool:
        """Whether the coming update's groups are trained, and its step's evaluation allows it."""
        if self._unsettled:
            return False
        if not self._is_last_update:
            return True
        # The step's last update overwrites the version that its held-out groups are sampled from.
        step = self.state.step
        return len(self._evaluated.get(step, ())) == self.plan.count(step, Kind.EVALUATION)

    def _hand_out(self, reporter: Rank | None) -> Orders:
        state = self.state
        orders: Orders = []
        # Free ranks are served first, so that nothing queues on one rank while another idles.
        served = [reporter] if reporter else []
        while True:
            order = self._recruit(Role.ROLLOUT) or self._recruit(Role.TRAINING)
            if order is None:
                break
            orders.append(order)
            index, _ = order
            served.append(state.ranks[index])
        for rank in served:
            # One unit queues ahead, unless a rank that comes free sooner could be left without any.
            has_room = rank.training == 1 and state.backlog(Role.TRAINING) > 2 * self.plan.ranks
            if has_room and self.policy.keeps(rank, state):
                orders.append((rank.index, self._train(rank)))
        orders += self._sampling.top_up(lambda rank: self.policy.keeps(rank, state))
        return orders

    def _to_all(self, command: Command) -> Orders:
        return [(index, command) for index in range(self.plan.workers)]

    def _next_update(self) -> Update:
        state = self.state
        members = self._order.steps[state.step]
        divisor = max(1, sum(members[place].divisor for place in self._places))
        version = None
        if self._is_last_update:
            state.version += 1
            version = state.version
        trainers = tuple(sorted(state.trainers))
        samplers = self._sampling.take_samplers()
        update = Update(state.step, state.updates, version, divisor, trainers, samplers)
        state.updates += 1
        state.trainers = set()
        return update

    def _close_step(self) -> messages.Close:
        state = self.state
        step = state.step
        members = self._order.steps.pop(step, {})
        trained = [members[place].group for place in sorted(members)]
        held_out = sorted(self._evaluated.pop(step, ()))
        dropped = sorted(self._dropped.pop(step, ()))
        close = messages.Close(step, tuple(trained + held_out), tuple(dropped))
        del state.generated[step]
        state.step += 1
        self._enter_step()
        return close

    @property
    def _unit_is_filling(self) -> bool:
        """Whether some of a cell's ranks would get no group, and more groups are on their way."""
        state = self.state
        untaken = self._unsettled - len(self._tokens)
        wanted = min(self.plan.cell, untaken)
        if not 0 < len(state.ready) < wanted:
            return False
        return self._sampling.off_rank > 0 or any(rank.generating for rank in state.ranks)

    def _recruit(self, role: Role) -> tuple[int, Command] | None:
        """Ask the policy for a rank in this role, and give that rank its next work."""
        state = self.state
        if role is Role.TRAINING and self._unit_is_filling:
            return None
        if not state.backlog(role):
            return None
        recruit = self.policy.recruit(role, state)
        if not recruit:
            return None
        rank, reason, not_before = recruit
        if not_before > state.now:
            self.wake_at = min(self.wake_at, not_before)
            return None
        is_move = self._employ(rank, role)
        if not is_move:
            reason = ""
        if role is Role.ROLLOUT:
            return rank.index, self._sampling.begin(rank, reason)
        return rank.index, self._train(rank, reason)

    def _employ(self, rank: Rank, role: Role) -> bool:
        """Give a rank a role. Returns whether that is a change of role."""
        state = self.state
        is_move = rank.has_worked and rank.role is not role
        state.free[rank.role].pop(rank.index, None)
        state.members[rank.role] -= 1
        state.members[role] += 1
        rank.role = role
        rank.has_worked = True
        return is_move

    def _samplers_per_step(self) -> float:
        return self.policy.samplers(self.state)

    def _train(self, rank: Rank, reason: str = "") -> Train:
        # Units shrink as the step runs out, so that the trainers finish together.
        limit = 1 if self.plan.trains_singly else len(self.state.ready) // (4 * self.plan.ranks)
        return self._take_unit(rank, max(1, limit), reason)

    def _take_unit(self, rank: Rank, limit: int, reason: str, team: Team | None = None) -> Train:
        """Give a worker its next unit of ready groups.

        Each of its ranks gets up to `limit` groups that fit a micro-batch, or one that is larger.
        """
        state = self.state
        plan = self.plan
        most_groups = limit * plan.cell
        room = plan.micro_batch_tokens * plan.cell
        unit: list[GroupId] = []
        while state.ready and len(unit) < most_groups:
            tokens = state.ready[0].train_tokens
            if len(unit) >= plan.cell and tokens > room:
                break
            group = state.ready.popleft().group
            unit.append(group)
            room -= tokens
            state.untaken_tokens -= tokens / plan.epochs
            self._tokens[group] = tokens
        rank.training += 1
        state.trainers.add(rank.index)
        is_first_update = state.updates % plan.updates_per_step == 0
        interim = None if is_first_update else state.updates - 1
        return Train(tuple(unit), state.version, reason, team, interim, self._reward_std)
