"""Drives the coordinator with ranks whose events arrive in any order that MPI allows."""

import math
import random
import subprocess
import sys
from collections import Counter, deque
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankshift import Policy, Recruit, Role
from rankshift.config.job import RanksConfig
from rankshift.schedule.cells import Cells
from rankshift.schedule.coordinator import Coordinator
from rankshift.schedule.messages import (
    HUB,
    BatchId,
    BatchSize,
    Generate,
    Generated,
    GroupId,
    Kind,
    Part,
    Resumed,
    Scored,
    Stop,
    Switched,
    Tick,
    Train,
    Trained,
    Update,
)
from rankshift.schedule.state import Evaluation, Plan, Sizes
from rankshift.usercode.policy import make_policy


class FakeRank:
    """An engine."""

    def __init__(self):
        self.inbox, self.outbox = deque(), deque()
        self.batch, self.calling = [], []
        self.role = self.version = None
        self.stopped = False


def parts_of(samples):
    return tuple(Part(group, (number,)) for group, number in samples)


class Stubborn(Policy):
    """A user's policy that knows nothing of bars. It wants the first free rank for everything."""

    def __init__(self, favourite):
        self.favourite = favourite

    def recruit(self, role, state):
        rank = next((rank for rank in state.ranks if rank.is_free), None)
        if rank and (role is self.favourite or not state.backlog(self.favourite)):
            return Recruit(rank, "it is the first")
        return None


class FakeJob:
    """Ranks that check each command against the design's invariants as they carry it out."""

    def __init__(self, plan, ranks_config, rng, own_policy=None):
        self.plan, self.rng = plan, rng
        self.config = RanksConfig() if own_policy else ranks_config
        self.coordinator = Coordinator(
            plan, own_policy or make_policy(ranks_config, {}, plan.cells)
        )
        self.ranks = [FakeRank() for _ in range(plan.cells.engines)]
        self.sent_roles, self.rounds = {}, 0
        self.version, self.now = plan.first_step, 0.0
        self.first_version, self.scored, self.steps, self.trained = {}, {}, {}, {}
        self.away, self.ended, self.heard_ended, self.unscored = set(), set(), Counter(), []
        self.trainers, self.units = set(), []
        self.updates, self.dropped, self.since_update = (
            plan.first_step * plan.updates_per_step,
            [],
            [],
        )
        self.informative_share = rng.choice([0, 0.2, 0.8, 1])
        self.tool_share, self.switch_s = rng.choice([0, 0, 0.5]), rng.choice([0, 0.01, 100])
        # It ends only when nothing else can happen, as a sample that runs to the cap.
        self.straggler = rng.choice([None, GroupId(plan.first_step, 0)])
        # Some kinds of event are far slower than others.
        kinds = "obey", "end", "answer", "score", "tell"
        self.speed = {kind: rng.choice([1, 1, 30]) for kind in kinds}

    def run(self):
        self.send(self.coordinator.start())
        while not all(rank.stopped for rank in self.ranks):
            moves = list(self.moves())
            if not moves and self.coordinator.wake_at < math.inf:
                assert self.coordinator.wake_at > self.now
                self.now = self.coordinator.wake_at
                self.send(self.coordinator.handle(Tick(), self.now))
                continue
            if not moves and self.straggler:
                self.straggler = None
                continue
            assert moves, "deadlock"
            ((kind, index),) = self.rng.choices(moves, [self.speed[kind] for kind, _ in moves])
            getattr(self, kind)(index, self.ranks[index])
        assert not any(r.inbox or r.batch or r.calling for r in self.ranks)
        assert all(isinstance(event, Switched) for r in self.ranks for event in r.outbox)
        assert not self.away

    def may_end(self, rank):
        return [sample for sample in rank.batch if sample[0] != self.straggler]

    def moves(self):
        all_at_update = all(r.inbox and isinstance(r.inbox[0], Update) for r in self.ranks)
        for index, rank in enumerate(self.ranks):
            in_update = rank.inbox and isinstance(rank.inbox[0], Update)
            if rank.inbox and (all_at_update or not in_update) and self.cell_is_ready(index):
                yield "obey", index
            if self.may_end(rank) and not in_update:
                yield "end", index
            if rank.calling:
                yield "answer", index
            if self.unscored and not index:
                yield "score", index
            if rank.outbox:
                yield "tell", index

    def cell_of(self, index):
        """The engines of this engine's cell."""
        width = self.plan.cells.tensor_parallel
        return tuple(rank // width for rank in self.plan.cells.around(index * width)[::width])

    def cell_is_ready(self, index):
        """A cell trains only when each of its engines has come to the command."""
        if not isinstance(self.ranks[index].inbox[0], Train):
            return True
        inboxes = [self.ranks[member].inbox for member in self.cell_of(index)]
        return all(inbox and isinstance(inbox[0], Train) for inbox in inboxes)

    def note_move(self, index, command):
        """Only the first command of a cell's move has a reason."""
        cell = self.cell_of(index)
        is_move = self.sent_roles.get(cell, type(command)) is not type(command)
        assert bool(command.reason) == is_move
        assert not (is_move and self.config.policy == "static")
        self.sent_roles[cell] = type(command)

    def send(self, orders):
        for index, command in orders:
            if isinstance(command, Generate | Train):
                self.note_move(index, command)
            if index == HUB:
                assert all(group in self.scored for group in command.groups)
                self.steps[command.step] = [g for g in command.groups if g.kind is Kind.TRAINING]
                self.dropped += command.dropped
            else:
                assert not self.ranks[index].stopped
                self.ranks[index].inbox.append(command)

    def tell(self, index, rank):
        self.now += self.rng.random() ** 4
        match event := rank.outbox.popleft():
            case Generated():
                self.hear_of_ends(part.group for part in event.ended)
            case Resumed(part, ended):
                self.hear_of_ends([part.group] * ended)
        self.send(self.coordinator.handle(event, self.now))

    def hear_of_ends(self, groups):
        for group in groups:
            self.heard_ended[group] += 1
            self.unscored += [group] * (self.heard_ended[group] == self.plan.sizes(group)[2])

    def end(self, index, rank):
        """For the same bits, a group's samples leave together."""
        sample = self.rng.choice(self.may_end(rank))
        leaving = [s for s in rank.batch if s[0] == sample[0]] if self.plan.fixed_unit else [sample]
        rank.batch = [each for each in rank.batch if each not in leaving]
        calling = [each for each in leaving if self.rng.random() < self.tool_share]
        self.ended.update(ended := set(leaving) - set(calling))
        paused = (Part(sample[0], tuple(n for _, n in calling)),) * bool(calling)
        rank.outbox.append(Generated(index, self.rng.random(), parts_of(sorted(ended)), paused))
        rank.calling += paused

    def answer(self, index, rank):
        group, numbers = rank.calling.pop(self.rng.randrange(len(rank.calling)))
        # A tool's result can be too long for another turn.
        going_on = tuple(number for number in numbers if self.rng.random() < 0.9)
        self.ended.update((group, number) for number in numbers if number not in going_on)
        self.away.update((group, number) for number in going_on)
        rank.outbox.append(Resumed(Part(group, going_on), len(numbers) - len(going_on)))

    def score(self, index, rank):
        group = self.unscored.pop(self.rng.randrange(len(self.unscored)))
        trains = group.kind is Kind.TRAINING
        count = self.rng.choice([1, 1, 2, 5]) * (self.rng.random() < self.informative_share)
        batches = tuple(self.draw_batch() for _ in range(trains * count))
        self.scored[group] = Scored(group, trains * self.rng.randint(1, 99), batches, not count)
        self.rng.choice(self.ranks).outbox.append(self.scored[group])

    def draw_batch(self):
        ranks = self.rng.choice([n for n in (1, 1, 1, 2, 4) if self.plan.cells.shards % n == 0])
        tokens = self.rng.randint(1, 120)
        return BatchSize(tokens, tokens * (1 + self.rng.random()), ranks)

    def obey(self, index, rank):
        match command := rank.inbox.popleft():
            case Generate(parts, version):
                assert self.plan.may_leave_in_mid_step or index not in self.trainers
                self.generate(rank, parts, version)
                self.become(index, "rollout")
                rank.version = version
            case Train():
                for member in self.cell_of(index):
                    same = command if member == index else self.ranks[member].inbox.popleft()
                    assert replace(same, reason="") == replace(command, reason="")
                self.train(self.cell_of(index), command)
            case Update():
                assert all(
                    other is rank or other.inbox.popleft() == command for other in self.ranks
                )
                self.update(command)
            case Stop():
                assert self.version == self.plan.steps
                rank.stopped = True

    def train(self, cell, command):
        cells = self.plan.cells
        assert cell[0] * cells.tensor_parallel >= cells.spare_ranks
        assert command.version == self.version
        is_first = self.updates % self.plan.updates_per_step == 0
        assert command.interim == (None if is_first else self.updates - 1)
        for index in cell:
            rank = self.ranks[index]
            if rank.batch:
                assert self.plan.preempts
                rank.outbox.append(Generated(index, 0.1, preempted=parts_of(rank.batch)))
                self.away.update(rank.batch)
                rank.batch = []
            self.become(index, "training")
        for seats in command.rounds:
            self.compute(seats)
        self.rounds += 1
        self.trainers.update(cell)
        self.ranks[cell[0]].outbox.append(Trained(cell[0], self.rng.random()))

    def compute(self, seats):
        plan = self.plan
        assert len(seats) == plan.cells.size
        assert any(seats)
        at = 0
        while at < len(seats):
            sizes = [self.scored[group].batches[number] for group, number in seats[at]]
            width = max((size.ranks for size in sizes), default=1)
            assert at % width == 0
            assert seats[at : at + width] == (seats[at],) * width
            if len(sizes) > 1:
                assert width == 1
                assert not plan.trains_singly
                assert sum(size.tokens for size in sizes) <= plan.micro_batch_tokens
            self.since_update += seats[at]
            at += width

    def generate(self, rank, parts, version):
        plan, new = self.plan, [g for g, _ in parts if g not in self.first_version]
        if plan.is_first_done:
            assert version == self.version
        else:
            assert {max(0, group.step - plan.lag) for group, _ in parts} == {version}
            assert self.version - plan.lag <= version <= self.version, "not in the store"
            assert not rank.batch or (rank.version == version and not plan.fixed_unit)
        self.first_version |= dict.fromkeys(new, version)
        for group, numbers in parts:
            rank.batch += (samples := [(group, number) for number in numbers])
            if group in new:
                assert len(numbers) == plan.sizes(group)[2]
            else:
                assert self.away >= set(samples)
                self.away -= set(samples)
        assert len(rank.batch) <= max(math.prod(plan.sizes(g)[1:]) for g in self.first_version)
        begun = sum(g.kind is Kind.TRAINING and not g.draw for g in self.first_version)
        assert begun <= (self.version - plan.first_step + plan.lag + 1) * plan.groups_per_step
        if new and not new[0].draw:
            self.units.append(tuple(new))
        assert not plan.fixed_unit or len(new) == len(parts) or len(parts) == 1

    def become(self, index, role):
        rank = self.ranks[index]
        if rank.role not in (None, role):
            rank.outbox.append(Switched(index, self.switch_s))
        rank.role = role

    def update(self, command):
        step, plan = self.version, self.plan
        self.updates += 1
        is_last = self.updates == (step + 1) * plan.updates_per_step
        assert (command.step, command.number) == (step, self.updates - 1)
        assert command.version == (step + 1 if is_last else None)
        assert set(command.trainers) == self.trainers
        if self.config.policy == "scripted":
            wanted = self.config.script[step % len(self.config.script)]
            cells = {self.cell_of(index) for index in self.trainers}
            assert len(cells) == min(wanted // plan.cells.size, self.rounds)
        self.rounds = 0
        self.trained.setdefault(step, []).append((sorted(self.since_update), command.divisor))
        self.trainers, self.since_update = set(), []
        if is_last:
            self.check_step(step)
            self.version += 1

    def check_step(self, step):
        plan, groups = self.plan, [self.scored[group] for group in self.steps[step]]
        assert len(groups) == plan.groups_per_step
        size = len(groups) // plan.parts
        parts = [groups[at : at + size] for at in range(0, len(groups), size)] * plan.epochs
        for part, (batches, divisor) in zip(parts, self.trained[step], strict=True):
            assert batches == sorted(
                BatchId(g.group, n) for g in part for n in range(len(g.batches))
            )
            assert divisor == sum(g.divisor for g in part)
        for event in groups:
            assert not event.is_flat or event.group.draw == plan.max_redraws
            oldest = plan.max_age if plan.is_first_done else plan.lag
            assert step - self.first_version[event.group] <= oldest
        # The update has overwritten the step's version, which nothing may need any more.
        pinned = (
            g for g in self.first_version if g.kind is Kind.EVALUATION or not plan.is_first_done
        )
        assert all(group in self.scored for group in pinned if group.step <= step)


@st.composite
def fake_jobs(draw):
    shards, width = draw(st.sampled_from([1, 1, 2, 3, 4])), draw(st.sampled_from([1, 1, 2, 4]))
    cell = math.lcm(shards, width)
    spare = draw(st.just(0) | st.sampled_from(range(0, cell, width)))
    workers, steps = draw(st.integers(1, 6 if cell == 1 else 3)), draw(st.integers(1, 6))
    max_groups = draw(st.integers(1, 8))
    sizes = st.builds(Sizes, st.integers(1, 7), st.integers(1, max_groups), st.integers(1, 2))
    sizes = st.lists(sizes, min_size=1, max_size=2), st.integers(1, 3), st.integers(0, 2)
    lag, size, first = (
        draw(st.integers(0, 3)),
        draw(st.integers(1, 12)),
        draw(st.just(0) | st.integers(0, steps)),
    )
    max_age = draw(st.none() | st.integers(lag, lag + 2))
    unit = None if max_age is not None else draw(st.none() | st.integers(1, max_groups))
    has_passed = first and max_age is not None
    plan = Plan(
        evaluation=draw(st.none() | st.builds(Evaluation, *sizes)),
        cells=Cells(workers * cell + spare, shards, width),
        steps=steps,
        groups_per_step=size,
        samples=draw(st.integers(1, 3)),
        lag=lag,
        max_age=max_age,
        max_groups=max_groups,
        micro_batch_tokens=100,
        may_leave_in_mid_step=draw(st.booleans()),
        fixed_unit=unit,
        trains_singly=bool(unit) or draw(st.booleans()),
        preempts=max_age is not None or (not unit and draw(st.booleans())),
        first_step=first,
        parts=draw(st.sampled_from([n for n in (1, 2, 3) if size % n == 0])),
        epochs=draw(st.integers(1, 2)),
        needs_whole_step=draw(st.booleans()),
        max_redraws=draw(st.sampled_from([0, 0, 2])),
        passed_over=(0,) if has_passed and first < steps and draw(st.booleans()) else (),
    )
    most_static = workers if spare else workers - 1
    policies = ["elastic", "colocated", "scripted", "static"][: 4 if most_static else 3]
    config = RanksConfig(
        policy=draw(st.sampled_from(policies)),
        trainers=cell * draw(st.integers(1, max(1, most_static))),
        script=[cell * n for n in draw(st.lists(st.integers(1, workers), min_size=1, max_size=4))],
    )
    own_policy = draw(st.sampled_from([None] * 6 + [Stubborn(role) for role in Role]))
    return FakeJob(plan, config, random.Random(draw(st.integers(0, 2**32))), own_policy)


@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
@given(fake_jobs())
def test_no_order_of_events_breaks_an_invariant_or_deadlocks(job):
    job.run()
    plan = job.plan
    steps, size = range(plan.first_step, plan.steps), plan.groups_per_step
    expected = [(step, Kind.TRAINING, 0, size, plan.fixed_unit) for step in steps]
    if held_out := plan.evaluation:
        versions = {*range(0, plan.steps, held_out.every), plan.steps}
        due = (v + plan.version_lag if v else 0 for v in versions if v >= held_out.first_version)
        expected += [
            (step, Kind.EVALUATION, source, groups, most)
            for step in due
            for source, (groups, most, _) in enumerate(held_out.sets)
            if step >= plan.first_step
        ]
    groups = {GroupId(step, at, *rest) for step, *rest, n, _ in expected for at in range(n)}
    if plan.passed_over:
        groups = groups - {GroupId(plan.first_step, 0)} | {GroupId(0, 0)}
    redrawn = {group._replace(draw=group.draw + 1) for group in job.dropped}
    assert job.ended == {(g, n) for g in groups | redrawn for n in range(plan.sizes(g).samples)}
    trained = [group._replace(draw=0) for step in steps for group in job.steps[step]]
    in_data_order = sorted(group for group in groups if group.kind is Kind.TRAINING)
    assert (sorted(trained) if plan.is_first_done else trained) == in_data_order
    if plan.fixed_unit:
        assert sorted(job.units) == sorted(
            tuple(GroupId(step, at, *rest) for at in range(start, min(start + unit, stop)))
            for step, *rest, stop, unit in expected
            for start in range(0, stop, unit)
        )


@pytest.mark.parametrize("max_age", [1, 3, 9])
def test_a_sample_that_never_ends_holds_up_no_step_until_it_would_grow_too_old(max_age):
    plan = Plan(Cells(2), 8, 3, 1, 8, 100, samples=2, max_age=max_age, preempts=True)
    job = FakeJob(plan, RanksConfig(policy="static", trainers=1), random.Random(0))
    job.straggler = GroupId(0, 0)
    job.run()
    assert GroupId(0, 0) in job.steps[min(max_age, 7)]


def test_the_coordinator_imports_neither_torch_nor_mpi():
    code = "import sys, rankshift.schedule.coordinator; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "mpi4py", "h5py"} & set(modules)
