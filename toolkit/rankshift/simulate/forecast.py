"""Answers "how long on N GPUs, under each policy?" with the simulator."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import cache
from itertools import cycle, islice
from pathlib import Path

from rankshift.config import yaml_file
from rankshift.config.loading import validate
from rankshift.errors import InputError
from rankshift.schedule.elastic import Elastic
from rankshift.schedule.policies import Colocated, Policy, Static
from rankshift.simulate import calibration
from rankshift.simulate.scenario import Scenario, Steps, draw_steps
from rankshift.simulate.simulator import Outcome, Simulation
from rankshift.storage.code import Code, read
from rankshift.storage.run_folder import RunFolder
from rankshift.usercode.policy import OwnPolicy

_EVERY_SPLIT_UP_TO = 16
_MOST_GROUPS = 2**24


def load(source: Path, overrides: Iterable[str]) -> tuple[Scenario, Steps]:
    """A scenario and its groups, from a finished run's folder or from a YAML file."""
    folder = RunFolder.existing(source) if source.is_dir() else None
    values = calibration.scenario_of(folder) if folder else yaml_file.read(source)
    scenario = validate(Scenario, values, overrides)
    if scenario.steps * scenario.rollout.prompts_per_step > _MOST_GROUPS:
        raise InputError(f"steps x rollout.prompts_per_step is over the limit of {_MOST_GROUPS:,}.")
    if scenario.phases:
        drawn = draw_steps(scenario.phases, scenario.steps, scenario.rollout)
        return scenario, _stretch(drawn, scenario)
    measured = calibration.steps_of(folder) if folder else None
    if not measured:
        raise InputError(f"{source} describes no load: it has neither phases nor trajectories.")
    return scenario, _stretch(measured, scenario)


def code_of(source: Path, overrides: Iterable[str]) -> Code:
    """The run's stored code, so that its policy is simulated as it ran, unless it is named anew."""
    is_named = any(override.startswith("ranks") for override in overrides)
    return {} if is_named else read(RunFolder(source).code)


def _stretch(measured: Steps, scenario: Scenario) -> Steps:
    """The measured groups, repeated or thinned to the scenario's sizes."""
    rollout = scenario.rollout
    steps = []

    def fitted(of_samples: Sequence[int]) -> list[int]:
        return list(islice(cycle(of_samples), scenario.samples))

    for step in range(scenario.steps):
        groups = [
            replace(group, lengths=fitted(group.lengths), turns=fitted(group.turns))
            for group in measured[step * len(measured) // scenario.steps]
        ]
        steps.append(list(islice(cycle(groups), rollout.prompts_per_step)))
    return steps


def simulate(scenario: Scenario, steps: Steps, workers: int, policy: Policy) -> Outcome:
    return Simulation(scenario, steps, workers, policy).run()


def static_splits(scenario: Scenario, steps: Steps, workers: int) -> dict[int, Outcome]:
    """The outcomes of static splits, by their trainers.

    A small job gets every split, and a large one the best that a search finds.
    """

    @cache
    def outcome(trainers: int) -> Outcome:
        return simulate(scenario, steps, workers, Static(trainers))

    cell = scenario.plan(workers).cells.size
    # Spare ranks generate, so with any of them all whole cells may train.
    cells = math.ceil(workers / cell)
    if cells <= _EVERY_SPLIT_UP_TO:
        return {trainers * cell: outcome(trainers) for trainers in range(1, cells)}
    # More trainers help up to a point and then hurt, so look ever closer around the best so far.
    groups = (group for step in steps for group in step if group.informative)
    train_s = sum(map(scenario.costs.train_s, groups))
    training_share = train_s / workers / scenario.limit_s(steps, workers)
    best = min(max(1, round(training_share * cells)), cells - 1)
    stride = cells // 16
    while stride >= max(1, cells // 128):
        near = [n for n in (best, best - stride, best + stride) if 0 < n < cells]
        better = min(near, key=lambda trainers: outcome(trainers).wall_seconds)
        if better == best:
            stride //= 2
        best = better
    return {best * cell: outcome(best)}


def compare_policies(
    scenario: Scenario, steps: Steps, workers: int, code: Code | None = None
) -> dict[str, Outcome]:
    if scenario.supervised:
        all_train = Static(scenario.plan(workers).workers)
        return {"supervised": simulate(scenario, steps, workers, all_train)}
    outcomes = {}
    name = scenario.ranks.policy
    if ":" in name:
        outcomes[Path(name).name] = simulate(scenario, steps, workers, OwnPolicy(name, code or {}))
    splits = static_splits(scenario, steps, workers)
    outcomes["elastic"] = simulate(scenario, steps, workers, Elastic())
    outcomes["colocated"] = simulate(scenario, steps, workers, Colocated())
    for trainers, outcome in splits.items():
        outcomes[f"static, trainers={trainers}"] = outcome
    return outcomes


def as_json(workers: int, outcomes: dict[str, Outcome], limit_s: float) -> str:
    lines = []
    for name, outcome in outcomes.items():
        row = {"workers": workers, "policy": name, **asdict(outcome), "limit_seconds": limit_s}
        lines.append(json.dumps(row))
    return "\n".join(lines)


def as_table(workers: int, outcomes: dict[str, Outcome], limit_s: float) -> str:
    fastest = min(outcome.wall_seconds for outcome in outcomes.values())
    title = f"simulated, {workers} workers"
    times = f"{'wall s':>10}{'x fastest':>11}{'GPU-hours':>11}"
    lines = [f"{title:26}{times}{'busy':>6}{'moves':>8}{'wait in cells':>15}"]
    for name, outcome in outcomes.items():
        wall_s = outcome.wall_seconds
        gpu_hours = wall_s * workers / 3600
        lines.append(
            f"{name:26}{wall_s:10.1f}{wall_s / fastest:11.2f}"
            f"{gpu_hours:11.2f}{outcome.busy_fraction:6.0%}{outcome.resizes:8}"
            f"{outcome.waiting_share:15.0%}"
        )
    lines.append(f"{'the limit, at full batches':26}{limit_s:10.1f}\n")
    return "\n".join(lines)
