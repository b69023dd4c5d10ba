"""Predicts a whole run in a second, by simulating a short one on a likeness of its job.

The likeness has fewer groups. It has fewer cells in proportion, while that leaves enough of them.
From there on each of its samples stands for several, and costs as much as they do together.
"""

import math
from dataclasses import dataclass

from rankshift.config.loading import validate
from rankshift.schedule.policies import Policy
from rankshift.simulate.load import Load
from rankshift.simulate.scenario import Scenario
from rankshift.simulate.simulator import Progress, Simulation

# About so many samples are simulated.
_SAMPLES = 8192
# With fewer of any of these, the likeness would wait in ways that the job does not.
_LEAST_CELLS = 6
_LEAST_GROUPS_IN_A_BATCH = 2
_LEAST_ROWS_IN_THE_CACHE = 6
_LEAST_PASSES_IN_AN_UPDATE = 6
# The costs that do not grow with the number of samples.
_FIXED_COSTS = {"decode_step", "switch", "message", "jitter"}


@dataclass(frozen=True)
class Projection:
    seconds: float
    """From the first rollout to the last update, without a break."""
    first_step_s: float
    training_share: float
    """Of a step, the share from its first training to the end of its last update."""


def project(
    scenario: Scenario, load: Load, policy: Policy, keeps_cells: bool = False
) -> Projection:
    """Predict a run. `keeps_cells` is for a policy that counts on the job's number of cells."""
    rollout = scenario.rollout
    # So many steps are in flight together. The first of them start on idle ranks.
    in_flight = rollout.lag + 1
    settling = max(2, in_flight)
    steady_until = min(scenario.steps, settling + 2 * in_flight)
    groups = _SAMPLES / (steady_until * scenario.samples)
    small = likeness(scenario, load, groups, keeps_cells)
    if small.rollout.prompts_per_step > 1.5 * groups:
        steady_until = min(scenario.steps, settling + in_flight)
    # The last steps have no later ones to work on while they wait for their longest answers.
    simulated = min(scenario.steps, steady_until + in_flight)
    short = validate(Scenario, small.model_dump() | {"steps": simulated}, ())
    tail_of = rollout.prompts_per_step * scenario.samples
    steps = load.steps(simulated, short.rollout.prompts_per_step, scenario.samples, tail_of)

    simulation = Simulation(short, steps, short.workers, policy)
    seconds = simulation.run().wall_seconds
    first = simulation.progress[1]
    last = simulation.progress[steady_until]
    if simulated < scenario.steps:
        # A step may end early by using up what was generated before it. So count the work that
        # was done, in steps' worth, and not the steps that have ended.
        step_tokens = sum(sum(group.lengths) for group in steps[0])
        generating = last.generating_s / last.busy_s

        def done(at: Progress) -> float:
            tokens = generating * at.generated_tokens + (1 - generating) * at.trained_tokens
            return tokens / step_tokens

        settled = simulation.progress[settling]
        step_s = (last.wall_s - settled.wall_s) / (done(last) - done(settled))
        seconds += (scenario.steps - simulated) * step_s
    return Projection(seconds, first.wall_s, last.training_s / last.wall_s)


def likeness(scenario: Scenario, load: Load, groups: float, keeps_cells: bool) -> Scenario:
    """Shrink a job towards so many groups a step, as far as its steps stay as long as they are."""
    rollout = scenario.rollout
    cells = scenario.plan(scenario.workers).cells
    share = groups / rollout.prompts_per_step
    workers = scenario.workers
    kept_cells = max(_LEAST_CELLS, math.ceil(share * cells.count))
    if kept_cells < cells.count and not keeps_cells:
        workers = kept_cells * cells.size
    fair_groups = rollout.prompts_per_step * workers / scenario.workers
    groups = max(groups, fair_groups / _most_weight(scenario, load))
    parts = scenario.updates_per_step
    groups = parts * math.ceil(groups / parts)
    if groups >= rollout.prompts_per_step:
        return scenario

    weight = fair_groups / groups
    costs = scenario.costs.model_dump()
    for name in costs.keys() - _FIXED_COSTS:
        costs[name] *= weight
    costs["update"] = scenario.update_s(scenario.workers, scenario.workers)
    sizes = {
        "prompts_per_step": groups,
        "prompts_per_unit": rollout.fixed_unit if scenario.reproducible is True else "auto",
        "max_sequences": rollout.max_sequences,
    }
    if scenario.reproducible is not True:
        in_a_batch = max(1, round(rollout.max_groups / weight))
        sizes["max_sequences"] = in_a_batch * scenario.samples
    changes = {
        "workers": workers,
        "parameters": 0,
        "cache_tokens": scenario.cache_tokens and math.ceil(scenario.cache_tokens / weight),
        "rollout": rollout.model_dump() | sizes,
        "costs": costs,
    }
    return validate(Scenario, scenario.model_dump() | changes, ())


def _most_weight(scenario: Scenario, load: Load) -> float:
    """Return for how many samples one may stand."""
    if scenario.reproducible is True:
        return 1
    rollout = scenario.rollout
    groups_of_a_rank = rollout.prompts_per_step / scenario.workers
    in_a_batch = min(rollout.max_groups, groups_of_a_rank * rollout.tensor_parallel)
    rows_in_the_cache = (scenario.cache_tokens or math.inf) / load.context_tokens
    pass_tokens = max(scenario.micro_batch_tokens, load.answer_tokens)
    passes_of_a_group = scenario.samples * load.answer_tokens / pass_tokens
    passes = groups_of_a_rank * passes_of_a_group / scenario.updates_per_step
    most = min(
        in_a_batch / _LEAST_GROUPS_IN_A_BATCH,
        rows_in_the_cache / _LEAST_ROWS_IN_THE_CACHE,
        passes / _LEAST_PASSES_IN_AN_UPDATE,
    )
    return max(1, most)
