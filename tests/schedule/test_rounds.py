"""Which micro-batches share a round, and when a cell starts one."""

import pytest

from rankshift.schedule.cells import Cells
from rankshift.schedule.coordinator import Coordinator
from rankshift.schedule.messages import (
    BatchId,
    BatchSize,
    Generate,
    Generated,
    GroupId,
    Rewarded,
    Scored,
    Tick,
    Train,
    Trained,
)
from rankshift.schedule.policies import Colocated, Static
from rankshift.schedule.rounds import Batch, Deal, dearest_first
from rankshift.schedule.state import Plan


def dealt(sizes, seats, most_tokens=0, depth=1):
    """Deal micro-batches of these (tokens, ranks), and return the tokens of those in each seat."""
    batches = [
        Batch(BatchId(GroupId(0, 0), number), BatchSize(tokens, tokens, ranks))
        for number, (tokens, ranks) in enumerate(sizes)
    ]
    deal = Deal(sorted(batches, key=dearest_first), seats, most_tokens, depth)
    return [[sizes[batch.number][0] for batch in seat] for seat in deal.round()], deal.evenness


def whole(*tokens):
    return [(each, 1) for each in tokens]


@pytest.mark.parametrize(
    ("sizes", "settings", "seats", "evenness"),
    [
        (whole(10, 90, 12, 100), (2,), [[100], [90]], 0.95),
        (whole(100), (2,), [[100], []], 0.5),
        # Small ones fill the time in which a seat would wait, as far as its budget goes.
        (whole(100, 50, 30, 20), (2, 100), [[100], [50, 30, 20]], 1),
        (whole(100, 50, 30, 20), (2, 75), [[100], [50, 20]], 0.85),
        (whole(40, 30, 20, 10), (2, 100, 2), [[40, 10], [30, 20]], 1),
        # A split one costs each rank its share, and starts at a multiple of its ranks.
        ([(100, 1), (180, 2), (320, 4), (70, 1)], (4, 500), [[180], [180], [100], [70]], 0.875),
    ],
)
def test_a_round_holds_micro_batches_of_like_cost(sizes, settings, seats, evenness):
    assert dealt(sizes, *settings) == (seats, pytest.approx(evenness))


class Job:
    """A step of so many groups, on one cell of two ranks that generates and one that trains."""

    def __init__(self, groups, policy=None, trains_singly=True):
        plan = Plan(Cells(4, shards=2), 1, groups, 0, groups, 100, trains_singly=trains_singly)
        self.coordinator = Coordinator(plan, policy or Static(1))
        self.started = self.coordinator.start()
        self.parts = {
            part.group.position: (engine, part)
            for engine, command in self.started
            for part in command.parts
        }

    def tell(self, event, now):
        """Return the positions of the groups in each seat of the rounds that the event starts."""
        orders = self.coordinator.handle(event, now)
        trains = [command for engine, command in orders if engine == 2]
        assert all(isinstance(command, Train) for command in trains)
        seats = [seat for command in trains for each in command.rounds for seat in each]
        return [[batch.group.position for batch in seat] for seat in seats]

    def generate(self, position, now):
        engine, part = self.parts[position]
        self.coordinator.handle(Generated(engine, 1.0, (part,)), now)
        return part.group

    def score(self, position, tokens, now):
        group = self.generate(position, now)
        return self.tell(Scored(group, 1, (BatchSize(tokens, tokens),)), now)


def test_the_engines_of_a_cell_get_equal_loads():
    orders = Job(groups=7).started
    assert all(isinstance(command, Generate) for _, command in orders)
    assert [(engine, len(command.parts)) for engine, command in orders] == [(0, 4), (1, 3)]


def test_an_uneven_round_waits_for_more_but_no_longer_than_it_would_waste():
    job = Job(groups=5)
    assert job.score(0, 100, now=0) == []
    assert job.score(1, 20, now=0) == []
    assert job.score(2, 100, now=0) == [[0], [2]]
    # The cell takes 0.05 s for a token, so these 20 were worth a wait of 1 s, which is over.
    assert job.tell(Trained(2, 10.0), now=10) == [[1], []]
    assert job.tell(Trained(2, 2.0), now=12) == []
    assert job.score(3, 50, now=20) == []
    assert job.coordinator.wake_at == pytest.approx(20 + 50 * 0.05)
    assert job.tell(Tick(), now=23) == [[3], []]
    assert job.tell(Trained(2, 5.0), now=28) == []
    # Nothing more will come.
    assert job.score(4, 50, now=30) == [[4], []]


def test_small_micro_batches_share_seats_but_leave_a_round_for_each_free_cell():
    job = Job(groups=1, policy=Colocated(), trains_singly=False)
    scored = Scored(job.generate(0, now=0), 1, (BatchSize(10, 10),) * 8)
    orders = job.coordinator.handle(scored, 0)
    seats = [[len(seat) for seat in command.rounds[0]] for _, command in orders]
    assert seats == [[2, 2]] * 4


def test_frozen_models_score_on_each_engine_in_turn_and_on_the_free_ones_first():
    job = Job(groups=8)
    groups = [job.generate(position, now=0) for position in range(4)]
    orders = [order for group in groups for order in job.coordinator.handle(Rewarded(group), 0)]
    assert [engine for engine, _ in orders] == [2, 3, 0, 1]
