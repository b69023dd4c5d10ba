"""A simulated trainer: how a group is cut into micro-batches, and how long a cell's rounds take."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rankshift.schedule.cells import Cells
from rankshift.schedule.messages import BatchId, BatchSize, Round
from rankshift.simulate.scenario import Costs, GroupShape, Scenario
from rankshift.train.setup import TrainingSetup

# A rank with an empty seat makes a pass over so many tokens, to lend its shard to the others.
_FILLER_TOKENS = 2


class MicroBatch(NamedTuple):
    size: BatchSize
    seconds: float
    """Its time on each of its ranks, without the cost of the pass itself."""


class CellTime(NamedTuple):
    seconds: float
    working_s: float
    """The mean over the cell's ranks of the time in which they do not wait."""


def cut(group: GroupShape, scenario: Scenario) -> list[MicroBatch]:
    """Cut a group as train/cut.py does. Each micro-batch computes the prompt again."""
    if not group.informative:
        return []
    prompt = group.prompt_tokens
    budget = max(scenario.seat_tokens, 2 * prompt)
    completions: list[int] = []
    for length in group.lengths:
        if completions and prompt + completions[-1] + length <= budget:
            completions[-1] += length
        else:
            completions.append(length)
    # The largest power of two that divides the shards.
    most_split_ranks = scenario.shards & -scenario.shards
    setup = TrainingSetup(
        max_rank_tokens=scenario.max_rank_tokens, most_split_ranks=most_split_ranks
    )
    costs = scenario.costs
    fixed_s = costs.train_group / len(completions) + costs.train_prompt_token * prompt
    batches = []
    for completion in completions:
        tokens = prompt + completion
        ranks = setup.ranks_for(tokens)
        seconds = fixed_s + costs.train_completion_token * completion
        batches.append(MicroBatch(BatchSize(tokens, tokens, ranks), seconds / ranks))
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
