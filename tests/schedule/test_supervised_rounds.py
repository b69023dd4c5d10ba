"""Drives the coordinator through supervised runs, whose rows are read in any order."""

import heapq
import math
import random
from collections import Counter, defaultdict
from itertools import count

import pytest

from rankshift.schedule.cells import Cells
from rankshift.schedule.coordinator import Coordinator
from rankshift.schedule.messages import (
    BatchSize,
    Kind,
    Read,
    Scored,
    Tick,
    Train,
    Trained,
    Update,
)
from rankshift.schedule.policies import Static
from rankshift.schedule.state import Evaluation, Plan, Sizes

BUDGET = 4096


def plan_of(cells, rows, **more):
    sizes = {"steps": 3, "groups_per_step": rows, "max_groups": 1, "micro_batch_tokens": BUDGET}
    return Plan(cells, **sizes, lag=1, is_supervised=True, needs_whole_step=True, **more)


def run(plan, rng, reading_s):
    """Returns each command with its engine, the rows' tokens, and the time at a token a second."""
    coordinator = Coordinator(plan, Static(plan.workers))
    tokens = {}
    events = []
    order = count()
    free_at = defaultdict(float)
    given = []
    now = 0.0
    orders = coordinator.start()
    while True:
        for engine, command in orders:
            # Each engine of a cell gets its rounds, and the first reports them.
            if isinstance(command, Train) and engine != plan.cells.around(engine)[0]:
                continue
            given.append((engine, command))
            if isinstance(command, Read):
                for group in command.groups:
                    size = tokens[group] = min(BUDGET, math.ceil(rng.lognormvariate(5.5, 0.8)))
                    event = Scored(group, size, (BatchSize(size, size),))
                    heapq.heappush(events, (now + rng.random() * reading_s, next(order), event))
            if isinstance(command, Train):
                (seats,) = command.rounds
                seconds = max(sum(tokens[batch.group] for batch in seat) for seat in seats)
                assert seconds <= BUDGET
                free_at[engine] = max(now, free_at[engine]) + seconds
                heapq.heappush(events, (free_at[engine], next(order), Trained(engine, seconds)))
        if not events:
            return given, tokens, now
        if coordinator.wake_at < events[0][0]:
            now, event = coordinator.wake_at, Tick()
        else:
            now, _, event = heapq.heappop(events)
        orders = coordinator.handle(event, now)


@pytest.mark.parametrize("seed", range(40))
def test_each_row_is_trained_in_its_update_and_each_held_out_row_measured_at_its_version(seed):
    rng = random.Random(seed)
    shards = rng.choice([1, 1, 2, 3])
    plan = plan_of(
        Cells(shards + rng.randrange(5), shards, 1),
        rows=2 * rng.randint(1, 20),
        parts=rng.choice([1, 2]),
        epochs=rng.choice([1, 2]),
        trains_singly=rng.random() < 0.3,
        may_leave_in_mid_step=rng.random() < 0.5,
        evaluation=Evaluation((Sizes(rng.randint(1, 9), 1, 1), Sizes(2, 1, 1)), every=2),
    )
    given, tokens, _ = run(plan, rng, reading_s=rng.choice([1, 10**5]))
    dealt = Counter()
    divisor = 0
    trainers = set()
    for engine, command in given:
        if isinstance(command, Train):
            for group in (batch.group for seat in command.rounds[0] for batch in seat):
                dealt[group] += 1
                assert command.version == group.step
                if group.kind is Kind.EVALUATION:
                    assert command.interim is None
                else:
                    divisor += tokens[group]
                    trainers.update(plan.cells.around(engine))
        if isinstance(command, Update) and engine == 0:
            assert command.divisor == divisor
            assert set(command.trainers) == trainers
            divisor = 0
            trainers = set()
    assert {group.step for group in dealt if group.kind is Kind.EVALUATION} == {0, 2, 3}
    assert len(dealt) == 3 * (plan.groups_per_step + plan.count(0, Kind.EVALUATION))


@pytest.mark.parametrize(
    ("ranks", "shards", "rows"),
    [(2, 1, 32), (8, 1, 128), (8, 8, 128), (64, 8, 2048), (64, 1, 2048)],
)
def test_the_ranks_get_full_and_equally_costly_passes(ranks, shards, rows):
    given, tokens, seconds = run(plan_of(Cells(ranks, shards, 1), rows), random.Random(0), 1)
    work = sum(tokens.values())
    passes = shards * sum(isinstance(command, Train) for _, command in given)
    assert work / ranks / seconds > 0.9
    assert work / passes > 0.5 * BUDGET
