"""Answers "how long on N GPUs, under each policy?" with the simulator."""

import json
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import cache
from itertools import cycle, islice
from pathlib import Path

from rankshift import yaml_file
from rankshift.config_file import validate
from rankshift.errors import InputError
from rankshift.report import calibration
from rankshift.schedule.elastic import Elastic
from rankshift.schedule.policies import Colocated, Policy, Static
from rankshift.schedule.scenario import Scenario, Steps, draw_steps
from rankshift.schedule.simulator import Outcome, Simulation
from rankshift.storage.run_folder import RunFolder

_EVERY_SPLIT_UP_TO = 16


def load(source: Path, overrides: Iterable[str]) -> tuple[Scenario, Steps]:
    """A scenario and its groups, from a finished run's folder or from a YAML file."""
    folder = RunFolder.existing(source) if source.is_dir() else None
    values = calibration.scenario_of(folder) if folder else yaml_file.read(source)
    scenario = validate(Scenario, values, overrides)
    if scenario.phases:
        return scenario, draw_steps(scenario.phases, scenario.steps, scenario.rollout)
    if not (measured := folder and calibration.steps_of(folder)):
        raise InputError(f"{source} describes no load: it has neither phases nor trajectories.")
    return scenario, _stretch(measured, scenario)


def _stretch(measured: Steps, scenario: Scenario) -> Steps:
    """The measured groups, repeated or thinned to the scenario's sizes."""
    rollout, steps = scenario.rollout, []
    for step in range(scenario.steps):
        groups = [
            replace(group, lengths=list(islice(cycle(group.lengths), rollout.samples_per_prompt)))
            for group in measured[step * len(measured) // scenario.steps]
        ]
        steps.append(list(islice(cycle(groups), rollout.prompts_per_step)))
    return steps


def simulate(scenario: Scenario, steps: Steps, workers: int, policy: Policy) -> Outcome:
    return Simulation(scenario.plan(workers), policy, scenario.costs, steps).run()


def static_splits(scenario: Scenario, steps: Steps, workers: int) -> dict[int, Outcome]:
    """By trainers: every split of a small job, and the best that a search finds for a large one."""

    @cache
    def outcome(trainers: int) -> Outcome:
        return simulate(scenario, steps, workers, Static(trainers))

    if workers <= _EVERY_SPLIT_UP_TO:
        return {trainers: outcome(trainers) for trainers in range(1, workers)}
    # More trainers help up to a point and then hurt, so look ever closer around the best so far.
    best, stride = workers // 2, workers // 4
    while stride >= max(1, workers // 128):
        near = [n for n in (best, best - stride, best + stride) if 0 < n < workers]
        better = min(near, key=lambda trainers: outcome(trainers).wall_seconds)
        best, stride = better, stride // 2 if better == best else stride
    return {best: outcome(best)}


def compare_policies(scenario: Scenario, steps: Steps, workers: int) -> dict[str, Outcome]:
    splits = static_splits(scenario, steps, workers)
    return {
        "elastic": simulate(scenario, steps, workers, Elastic()),
        "colocated": simulate(scenario, steps, workers, Colocated()),
        **{f"static, trainers={trainers}": outcome for trainers, outcome in splits.items()},
    }


def as_json(workers: int, outcomes: dict[str, Outcome]) -> str:
    rows = ({"workers": workers, "policy": name} | asdict(o) for name, o in outcomes.items())
    return "\n".join(map(json.dumps, rows))


def as_table(workers: int, outcomes: dict[str, Outcome]) -> str:
    fastest = min(outcome.wall_seconds for outcome in outcomes.values())
    title = f"simulated, {workers} workers"
    lines = [f"{title:26}{'wall s':>10}{'x fastest':>11}{'GPU-hours':>11}{'busy':>6}{'moves':>8}"]
    lines += [
        f"{name:26}{o.wall_seconds:10.1f}{o.wall_seconds / fastest:11.2f}"
        f"{o.wall_seconds * workers / 3600:11.2f}{o.busy_fraction:6.0%}{o.resizes:8}"
        for name, o in outcomes.items()
    ]
    return "\n".join(lines) + "\n"
