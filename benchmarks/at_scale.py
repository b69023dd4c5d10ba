"""Simulates the six shapes at GPU scale."""

import argparse
from itertools import product
from multiprocessing import Pool
from statistics import mean

import shapes
from rankshift.schedule.elastic import Elastic
from rankshift.schedule.policies import Colocated
from rankshift.simulate import forecast
from rankshift.simulate.scenario import Scenario, Steps, draw_steps

SWITCHES_S = (0.1, 3.0, 10.0)
# Only the proportions count. These were measured with pythia-14m on a CPU.
MEASURED = {
    "prompt_token": 1.1e-4,
    "decode_step": 9e-3,
    "decode_row": 4.8e-4,
    "train_group": 0.04,
    "train_prompt_token": 3e-4,
    "train_completion_token": 8e-4,
    "update": 0.12,
}
# On a GPU, a decode step costs much the same for few rows as for many.
FLAT_DECODE = MEASURED | {"decode_step": 0.02, "decode_row": 1.4e-4}
COSTS = {"measured": MEASURED, "flat": FLAT_DECODE}


def build(shape: str, workers: int, costs: str, switch_s: float) -> tuple[Scenario, Steps]:
    """Four prompts for each rank, and all times stretched until a step holds a minute of work."""

    def stretched(factor: float) -> tuple[Scenario, Steps]:
        scenario = Scenario(
            steps=shapes.STEPS,
            rollout={"prompts_per_step": 4 * workers},
            costs={name: factor * seconds for name, seconds in COSTS[costs].items()}
            | {"switch": switch_s, "jitter": 0.15},
            phases=[
                phase | {"score_seconds": factor * phase.get("score_seconds", 0)}
                for phase in shapes.SIX[shape]
            ],
        )
        return scenario, draw_steps(scenario.phases, scenario.steps, scenario.rollout)

    scenario, steps = stretched(1)
    cost = scenario.costs
    group_s = mean(
        cost.prompt_token * group.prompt_tokens
        + (group.lengths[0] - 1) * (cost.decode_step / 4 + 8 * cost.decode_row)
        + group.informative * cost.train_s(group)
        for step in steps
        for group in step
    )
    return stretched(60 / (4 * group_s + cost.update))


def compare(shape: str, workers: int, costs: str) -> str:
    splits = forecast.static_splits(*build(shape, workers, costs, 0), workers)
    static_s = min(outcome.wall_seconds for outcome in splits.values())
    ratios = []
    for switch_s in SWITCHES_S:
        job = *build(shape, workers, costs, switch_s), workers
        colocated, elastic = (forecast.simulate(*job, kind()) for kind in (Colocated, Elastic))
        ratios.append(min(static_s, colocated.wall_seconds) / elastic.wall_seconds)
    return f"{workers:6} {shape:15}{static_s / shapes.STEPS:8.0f}" + "".join(
        f"{r:8.3f}" for r in ratios
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--costs", choices=COSTS, default="measured")
    args = parser.parse_args()
    print("simulated: elastic's speed over the best other policy, by the cost of a switch")
    print(f"{'ranks':>6} {'':15}{'step s':>8}" + "".join(f"{s:6g} s" for s in SWITCHES_S))
    with Pool() as pool:
        cases = product(args.workers, shapes.SIX)
        for line in [pool.apply_async(compare, (shape, n, args.costs)) for n, shape in cases]:
            print(line.get(), flush=True)


if __name__ == "__main__":
    main()
