"""The coordinator: an event goes in, and commands come out.

Whatever the policy and the order of events, each sample is generated to its end, and each
micro-batch is trained once an epoch, in the step that its order gives it, at that step's version.

A rank carries out its commands in order, so the coordinator never waits for an update to end:
the next step's work queues behind it.
"""

import math
from collections import defaultdict
from dataclasses import replace
from statistics import stdev

from rankshift.errors import JobError
from rankshift.schedule import messages
from rankshift.schedule.device_scoring import DeviceScoring
from rankshift.schedule.messages import Command, Event, GroupId, Kind, Role, Scored, Train, Update
from rankshift.schedule.orders import FirstDone, Fixed
from rankshift.schedule.policies import Policy
from rankshift.schedule.rounds import Deal
from rankshift.schedule.sampling import Sampling
from rankshift.schedule.state import Plan, Rank, State
from rankshift.schedule.training import Training

Orders = list[tuple[int, Command]]
"""Commands, each with the number of the engine that it goes to."""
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
        self._sampling = Sampling(self.state, self._order, lambda: policy.samplers(self.state))
        self._training = Training(self.state)
        self._device_scoring = DeviceScoring(self.state)
        self._evaluated: defaultdict[int, list[GroupId]] = defaultdict(list)
        self._to_measure: list[Scored] = []
        """The held-out groups of a supervised step, until they are offered to the trainers."""
        self._dropped: defaultdict[int, list[GroupId]] = defaultdict(list)
        self._places = range(0)
        """The places, among the step's groups, of those that the coming update trains."""
        self._reward_std = 0.0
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
        if state.step == self.plan.end:
            # An engine may report its switch after its cell's last round has been reported.
            return []
        state.now = now
        match event:
            case messages.Generated(index):
                self._sampling.note_generated(event)
                return self._advance(state.engines[index].cell)
            case messages.Trained(index):
                cell = state.engines[index].cell
                assert cell, "spare ranks never train"
                self._training.note_trained(event, cell)
                return self._advance(cell)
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
            if plan.is_supervised:
                self._to_measure.append(event)
                self._enter_update()
        elif event.is_flat and group.draw < plan.max_redraws:
            step = self._order.note_dropped(group)
            self._dropped[step].append(group)
            self._sampling.redraw(group)
        else:
            self.state.rates.note_scored(event, self.state.now)
            self.state.untaken_tokens += event.cost
            place = self._order.place(event)
            if place is None:
                return
            if plan.needs_whole_step:
                self._enter_update()
            elif place in self._places:
                self._training.offer(event)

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
        held_out = 0
        if plan.is_supervised and state.updates % plan.updates_per_step == 0:
            held_out = plan.count(state.step, Kind.EVALUATION)
        self._training.unscored = size + held_out
        self._places = range(start, start + size)
        if plan.needs_whole_step:
            if len(members) < count or len(self._to_measure) < held_out:
                return
            rewards = [reward for event in members.values() for reward in event.rewards]
            self._reward_std = stdev(rewards) if len(rewards) > 1 else 0.0
        for place in members.keys() & self._places:
            self._training.offer(members[place])
        while self._to_measure:
            self._training.offer(self._to_measure.pop())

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
        if self.plan.is_supervised and state.waiting:
            orders.append((messages.HUB, messages.Read(self._sampling.take_to_read())))
        orders += self._hand_out(reporter)
        orders += self._device_scoring.hand_out()
        if self._is_stalled and self.wake_at == math.inf:
            orders += self._overrule()
        self._check_not_starved()
        return orders

    @property
    def _is_stalled(self) -> bool:
        """Whether no work is under way, so that no event will come."""
        free_cells = sum(map(len, self.state.free.values()))
        return free_cells == self.plan.workers and not self._samples_are_under_way

    @property
    def _samples_are_under_way(self) -> bool:
        return self._sampling.generating > 0 or self._sampling.off_rank > 0

    def _overrule(self) -> Orders:
        """Keep the job going where the cell that the policy wants may be barred from its role."""
        state = self.state
        if not any(state.is_barred(rank, role) for rank in state.ranks for role in Role):
            return []
        role = Role.TRAINING if state.ready else Role.ROLLOUT
        if not any(state.can_take(rank, role) for rank in state.ranks):
            role = role.other
        allowed = (rank for rank in state.ranks if state.can_take(rank, role))
        rank = min(allowed, key=lambda rank: rank.role is not role)
        return self._employ(rank, role, "a cell that has trained may not leave before the update")

    def _check_not_starved(self) -> None:
        state = self.state
        if not self._is_stalled:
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
        if not self._training.is_done:
            return False
        if not self._is_last_update:
            return True
        # The step's last update overwrites the version that its held-out groups are sampled from.
        step = self.state.step
        return len(self._evaluated.get(step, ())) == self.plan.count(step, Kind.EVALUATION)

    def _hand_out(self, reporter: Rank | None) -> Orders:
        state = self.state

        def keeps(rank: Rank) -> bool:
            return self.policy.keeps(rank, state)

        orders: Orders = [*self._sampling.refill(keeps)]
        # Free cells are served first, so that nothing queues on one while another idles.
        served = [reporter] if reporter else []
        while True:
            recruit = self._recruit(Role.ROLLOUT) or self._recruit(Role.TRAINING)
            if not recruit:
                break
            rank, role, reason = recruit
            orders += self._employ(rank, role, reason)
            served.append(rank)
        for rank in served:
            # One round queues ahead, unless a cell that comes free sooner could be left without.
            is_plenty = state.backlog(Role.TRAINING) > 2 * self.plan.cells.ranks
            if rank.training == 1 and is_plenty and keeps(rank):
                orders += self._train(rank)
        orders += self._sampling.top_up(keeps)
        return orders

    def _to_all(self, command: Command) -> Orders:
        return [(index, command) for index in range(self.plan.cells.engines)]

    def _next_update(self) -> Update:
        state = self.state
        members = self._order.steps[state.step]
        divisor = max(1, sum(members[place].divisor for place in self._places))
        version = None
        if self._is_last_update:
            state.version += 1
            version = state.version
        engines_of = self.plan.cells.engines_of
        trainers = tuple(index for cell in sorted(state.trainers) for index in engines_of(cell))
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

    def _next_deal(self) -> Deal | None:
        """Return the next round, unless it had better wait for samples that are under way."""
        deal, not_before = self._training.next_deal()
        if not_before > self.state.now and self._samples_are_under_way:
            self.wake_at = min(self.wake_at, not_before)
            return None
        return deal

    def _recruit(self, role: Role) -> tuple[Rank, Role, str] | None:
        """Ask the policy which cell takes this role's next work now, and why."""
        state = self.state
        if not state.backlog(role):
            return None
        if role is Role.TRAINING and not self._next_deal():
            return None
        state.recruiting = role
        recruit = self.policy.recruit(role, state)
        if not recruit or state.is_barred(recruit.rank, role):
            return None
        if recruit.not_before > state.now:
            self.wake_at = min(self.wake_at, recruit.not_before)
            return None
        return recruit.rank, role, recruit.reason

    def _employ(self, rank: Rank, role: Role, reason: str) -> Orders:
        """Give a cell a role, and its next work in it. A move's first command has the reason."""
        state = self.state
        is_move = rank.has_worked and rank.role is not role
        state.free[rank.role].pop(rank.index, None)
        state.members[rank.role] -= 1
        state.members[role] += 1
        rank.role = role
        rank.has_worked = True
        work = self._train(rank) if role is Role.TRAINING else self._generate(rank)
        orders: Orders = [*work]
        if is_move:
            index, command = work[0]
            orders[0] = (index, replace(command, reason=reason))
        return orders

    def _generate(self, rank: Rank) -> list[tuple[int, messages.Generate]]:
        return self._sampling.begin(self.state.engines_of(rank))

    def _train(self, rank: Rank) -> list[tuple[int, Train]]:
        """Send the next round to each engine of a cell, unless that round had better wait."""
        state = self.state
        deal = self._next_deal()
        if not deal:
            return []
        seats = self._training.take(deal, rank)
        is_first_update = state.updates % self.plan.updates_per_step == 0
        interim = None if is_first_update else state.updates - 1
        command = Train((seats,), state.version, interim=interim, reward_std=self._reward_std)
        return [(index, command) for index in self.plan.cells.engines_of(rank.index)]
