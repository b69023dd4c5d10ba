"""Drives the coordinator with ranks whose events arrive in any order that MPI allows."""

import math
import random
import subprocess
import sys
from collections import Counter, deque

from hypothesis import given, settings
from hypothesis import strategies as st

from rankshift.config.job import RanksConfig
from rankshift.schedule.lockstep import make_coordinator
from rankshift.schedule.messages import (
    Disband,
    Generate,
    Generated,
    GroupId,
    Kind,
    Resumed,
    Scored,
    Stop,
    Switched,
    Tick,
    Train,
    Trained,
    Update,
)
from rankshift.schedule.state import Evaluation, Plan
from rankshift.usercode.policy import make_policy


class FakeRank:
    def __init__(self):
        self.inbox, self.outbox = deque(), deque()
        self.batch, self.scoring = [], []
        self.role = self.version = self.team = None
        self.group = None
        """The team whose process group it is in, also while it generates."""
        self.stopped = False


class FakeJob:
    """Ranks that check each command against the design's invariants as they carry it out."""

    def __init__(self, plan, ranks_config, rng):
        self.plan, self.config, self.rng = plan, ranks_config, rng
        self.coordinator = make_coordinator(plan, make_policy(ranks_config, {}))
        self.ranks = [FakeRank() for _ in range(plan.workers)]
        self.version, self.now = plan.first_step, 0.0
        self.started, self.trained, self.scored = Counter(), Counter(), {}
        self.trainers, self.units = set(), []
        self.informative_share = rng.choice([0, 0.2, 0.8, 1])
        self.tool_share, self.pauses, self.paused = rng.choice([0, 0, 0.5]), Counter(), set()
        self.switch_s = rng.choice([0, 0.01, 100])
        # Some kinds of event are far slower than others.
        self.speed = {kind: rng.choice([1, 1, 30]) for kind in ("obey", "end", "score", "tell")}

    def run(self):
        self.send(self.coordinator.start())
        while not all(rank.stopped for rank in self.ranks):
            moves = list(self.moves())
            if not moves and self.coordinator.wake_at < math.inf:
                assert self.coordinator.wake_at > self.now
                self.now = self.coordinator.wake_at
                self.send(self.coordinator.handle(Tick(), self.now))
                continue
            assert moves, "deadlock"
            ((kind, index),) = self.rng.choices(moves, [self.speed[kind] for kind, _ in moves])
            getattr(self, kind)(index, self.ranks[index])
        assert not any(r.inbox or r.outbox or r.batch or r.scoring for r in self.ranks)

    def moves(self):
        all_at_update = all(r.inbox and isinstance(r.inbox[0], Update) for r in self.ranks)
        for index, rank in enumerate(self.ranks):
            in_update = rank.inbox and isinstance(rank.inbox[0], Update)
            if rank.inbox and (all_at_update or not in_update) and self.team_is_ready(rank):
                yield "obey", index
            if rank.batch and not in_update:
                yield "end", index
            if rank.scoring:
                yield "score", index
            if rank.outbox:
                yield "tell", index

    def team_is_ready(self, rank):
        """A round of a team starts, and its group ends, only when every member has come to it."""
        if isinstance(rank.inbox[0], Disband):
            heads = [self.ranks[index].inbox for index in rank.group.members]
            return all(inbox and isinstance(inbox[0], Disband) for inbox in heads)
        team = getattr(rank.inbox[0], "team", None)
        heads = [self.ranks[index].inbox for index in team.members] if team else []
        return all(inbox and getattr(inbox[0], "team", None) == team for inbox in heads)

    def send(self, orders):
        for index, command in orders:
            assert not self.ranks[index].stopped
            self.ranks[index].inbox.append(command)

    def tell(self, index, rank):
        self.now += self.rng.random() ** 4
        self.send(self.coordinator.handle(rank.outbox.popleft(), self.now))

    def end(self, index, rank):
        group = rank.batch.pop(self.rng.randrange(len(rank.batch)))
        paused = (group,) * (self.rng.random() < self.tool_share)
        self.paused.update(paused)
        rank.outbox.append(Generated(index, (group,), self.rng.random(), paused))
        rank.scoring.append(group)

    def score(self, index, rank):
        group = rank.scoring.pop(self.rng.randrange(len(rank.scoring)))
        was_paused = group in self.paused
        self.paused.discard(group)
        # A tool's result can be too long for another turn.
        if was_paused and self.rng.random() < 0.9:
            self.pauses[group] += 1
            return rank.outbox.append(Resumed(group))
        trains = group.kind is Kind.TRAINING
        cost = self.rng.randint(1, 60) * (self.rng.random() < self.informative_share)
        self.scored[group] = Scored(group, trains * self.rng.randint(1, 99), trains * cost)
        rank.outbox.append(self.scored[group])

    def obey(self, index, rank):
        team = getattr(rank.inbox[0], "team", None)
        assert bool(team) == (bool(self.plan.smallest_team) and isinstance(rank.inbox[0], Train))
        if isinstance(rank.inbox[0], Disband):
            team = rank.group
        elif team:
            # A new group replaces the old one, whose members must all be here to end it.
            assert all(
                group is None or group.members == team.members
                for group in (self.ranks[member].group for member in team.members)
            )
            # Either all members shard anew or none does, and never while they hold a gradient.
            (rebuilds,) = {self.ranks[member].team != team for member in team.members}
            assert not (rebuilds and self.trainers)
            assert len(team.members) >= self.plan.smallest_team or self.config.policy != "elastic"
        for member in team.members if team else [index]:
            self.carry_out(member, self.ranks[member])

    def carry_out(self, index, rank):
        match command := rank.inbox.popleft():
            case Generate(groups, version):
                assert {max(0, group.step - self.plan.lag) for group in groups} == {version}
                assert self.version - self.plan.lag <= version <= self.version, "not in the store"
                assert not rank.batch or (rank.version == version and not self.plan.fixed_unit)
                self.become(index, rank, "rollout", command.reason)
                assert not (rank.team and index in self.trainers)
                rank.version, rank.team = version, None
                rank.batch += groups
                assert len(rank.batch) <= self.plan.max_groups
                self.started.update(groups)
                if any(map(self.pauses.__getitem__, groups)):
                    assert len(groups) == 1 or not self.plan.fixed_unit
                else:
                    self.units.append(groups)
            case Train(groups, version):
                assert not rank.batch
                assert {version, *(group.step for group in groups)} == {self.version}
                assert groups or command.team
                rank.team = rank.group = command.team
                assert all(self.scored[group].train_tokens for group in groups)
                assert len(groups) == 1 or not self.plan.fixed_unit
                self.become(index, rank, "training", command.reason)
                self.trained.update(groups)
                self.trainers.add(index)
                rank.outbox.append(Trained(index, groups, self.rng.random()))
            case Disband():
                assert index not in self.trainers
                rank.team = rank.group = None
            case Update():
                assert all(
                    other is rank or other.inbox.popleft() == command for other in self.ranks
                )
                self.update(command)
            case Stop():
                assert self.version == self.plan.steps
                rank.stopped = True

    def become(self, index, rank, role, reason):
        assert bool(reason) == (rank.role not in (None, role))
        if rank.role not in (None, role):
            assert self.config.policy != "static"
            rank.outbox.append(Switched(index, self.switch_s))
        rank.role = role

    def update(self, command):
        step = self.version
        groups = [self.scored[GroupId(step, at)] for at in range(self.plan.groups_per_step)]
        assert (command.step, command.number, command.version) == (step, step, step + 1)
        assert command.divisor == sum(group.divisor for group in groups)
        # This update overwrites the step's version, which nothing may need any more.
        assert all(group in self.scored for group in self.started if group.step <= step)
        assert all(self.trained[group.group] == bool(group.train_tokens) for group in groups)
        assert set(command.trainers) == self.trainers
        if self.config.policy == "scripted":
            informative = sum(bool(group.train_tokens) for group in groups)
            wanted = self.config.script[step % len(self.config.script)]
            full = wanted * bool(informative) if self.plan.smallest_team else informative
            assert len(self.trainers) == min(wanted, full)
        self.version, self.trainers = step + 1, set()


@st.composite
def fake_jobs(draw):
    workers, steps = draw(st.integers(1, 6)), draw(st.integers(1, 6))
    max_groups, team = draw(st.integers(1, 8)), draw(st.none() | st.integers(1, workers))
    sizes = st.integers(1, 7), st.integers(1, 3), st.integers(1, max_groups), st.integers(0, 2)
    plan = Plan(
        evaluation=draw(st.none() | st.builds(Evaluation, *sizes)),
        workers=workers,
        steps=steps,
        groups_per_step=draw(st.integers(1, 24)),
        lag=draw(st.integers(0, 3)),
        max_groups=max_groups,
        micro_batch_tokens=100,
        smallest_team=team,
        fixed_unit=None if team else draw(st.none() | st.integers(1, max_groups)),
        first_step=draw(st.just(0) | st.integers(0, steps)),
    )
    policies = ["elastic", "colocated", "scripted", "static"][: 3 if workers == 1 else 4]
    config = RanksConfig(
        policy=draw(st.sampled_from(policies)),
        trainers=draw(st.integers(1, max(1, workers - 1))),
        script=draw(st.lists(st.integers(1, workers), min_size=1, max_size=4)),
    )
    return FakeJob(plan, config, random.Random(draw(st.integers(0, 2**32))))


@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
@given(fake_jobs())
def test_no_order_of_events_breaks_an_invariant_or_deadlocks(job):
    job.run()
    plan = job.plan
    steps, size = range(plan.first_step, plan.steps), plan.groups_per_step
    expected = [(step, Kind.TRAINING, size, plan.fixed_unit) for step in steps]
    if held_out := plan.evaluation:
        versions = {*range(0, plan.steps, held_out.every), plan.steps}
        due = [
            version + plan.lag if version else 0
            for version in versions
            if version >= held_out.first_version
        ]
        sizes = Kind.EVALUATION, held_out.groups, held_out.max_groups
        expected += [(step, *sizes) for step in due if step >= plan.first_step]
    turns = job.started - job.pauses
    assert turns == {(step, at, kind): 1 for step, kind, n, _ in expected for at in range(n)}
    if plan.fixed_unit:
        assert sorted(job.units) == sorted(
            tuple((step, at, kind) for at in range(start, min(start + unit, stop)))
            for step, kind, stop, unit in expected
            for start in range(0, stop, unit)
        )


def test_the_coordinator_imports_neither_torch_nor_mpi():
    code = "import sys, rankshift.schedule.coordinator; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "mpi4py", "h5py"} & set(modules)
