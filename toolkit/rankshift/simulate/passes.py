"""A simulated trainer: how a group is cut into micro-batches, and how long a cell's rounds take."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rankshift.schedule.cells import Cells
from rankshift.schedule.messages import BatchId, BatchSize, Round
from rankshift.simulate.scenario import Costs, GroupShape, Scenario
from rankshift.train.batching import Piece, count_pairs, count_tokens, cut_lengths

# A rank with an empty seat makes a pass over so many tokens, to lend its shard to the others.
_FILLER_TOKENS = Piece.filler().tokens()


class MicroBatch(NamedTuple):
    size: BatchSize
    seconds: float
    """Its time on each of its ranks, without the cost of the pass itself."""


class CellTime(NamedTuple):
    seconds: float
    working_s: float
    """The mean over the cell's ranks of the time in which they do not wait."""


def cut(group: GroupShape, scenario: Scenario) -> list[MicroBatch]:
    """Cut a group as the trainer does. Each micro-batch computes the prompt again."""
    if not group.informative:
        return []
    prompt = group.prompt_tokens
    setup = scenario.setup
    costs = scenario.costs
    budget = setup.budget(scenario.micro_batch_tokens)
    runs = list(cut_lengths(prompt, group.lengths, budget, scenario.packed))
    fixed_s = costs.train_group / len(runs) + costs.train_prompt_token * prompt
    tokens_per_pair = costs.train_pair / (costs.train_completion_token or math.inf)
    batches = []
    for run in runs:
        tokens = count_tokens(prompt, group.lengths[run], scenario.packed)
        pairs = count_pairs(prompt, group.lengths[run])
        ranks = setup.ranks_for(tokens)
        seconds = fixed_s + costs.train_completion_token * (tokens - prompt)
        seconds += costs.train_pair * pairs
        size = BatchSize(tokens, tokens + tokens_per_pair * pairs, ranks)
        batches.append(MicroBatch(size, seconds / ranks))
    return batches


def time_rounds(
    rounds: Sequence[Round], seconds_of: Callable[[BatchId], float], cells: Cells, costs: Costs
) -> CellTime:
    """Time a cell's rounds. A shard group's round takes as long as its dearest seat."""
    filler_s = costs.train_pass + _FILLER_TOKENS * costs.train_completion_token
    working_s = 0.0
    slowest_s = 0.0
    for first in range(0, cells.size, cells.shards):
        shard_group_s = 0.0
        for seats in rounds:
            own_seats = seats[first : first + cells.shards]
            each_s = [costs.train_pass + sum(map(seconds_of, seat)) for seat in own_seats if seat]
            if cells.shards > 1:
                each_s += [filler_s] * own_seats.count(())
            shard_group_s += max(each_s, default=0.0)
            working_s += sum(each_s)
        slowest_s = max(slowest_s, shard_group_s)
    return CellTime(slowest_s, working_s / cells.size)
