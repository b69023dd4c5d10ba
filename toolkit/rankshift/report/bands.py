"""A setting's curve: the mean and the spread of its seeds, against steps, tokens or GPU-hours."""

import math
from dataclasses import dataclass
from enum import StrEnum
from functools import reduce

import numpy as np

from rankshift.errors import InputError
from rankshift.report.seeds import Run, Setting, Spread
from rankshift.report.series import Series, blocks
from rankshift.storage import attempts

_MOST_POINTS = 250


class Axis(StrEnum):
    STEPS = "steps"
    TOKENS = "tokens"
    GPU_HOURS = "gpu-hours"


@dataclass(frozen=True)
class Band:
    setting: Setting
    x: np.ndarray
    mean: np.ndarray
    spread: np.ndarray | None
    """None where there is one seed."""
    seeds: int


@dataclass(frozen=True)
class Curves:
    """What one figure shows."""

    metric: str
    axis: Axis
    x_label: str
    smooth: int
    """How many of a run's values make one point."""
    spread: Spread
    bands: list[Band]


def curves_of(
    settings: list[Setting], metric: str, axis: Axis, spread: Spread, smooth: int | None
) -> Curves:
    seeds = [_seeds_of(setting, metric) for setting in settings]
    longest = max((len(series) for each in seeds for _, series in each), default=1)
    is_held_out = metric.startswith("eval_")
    size = 1 if is_held_out else smooth or math.ceil(longest / _MOST_POINTS)
    bands = []
    for setting, each in zip(settings, seeds, strict=True):
        if not each:
            continue
        x, values = _aligned(each, axis)
        if not len(x):
            continue
        x = _block_means(x, size)
        values = np.array([_block_means(row, size) for row in values])
        width = spread.of(values) if len(values) > 1 else None
        bands.append(Band(setting, x, values.mean(axis=0), width, len(values)))
    runs = [run for each in seeds for run, _ in each]
    return Curves(metric, axis, _x_label(axis, runs), size, spread, bands)


def _seeds_of(setting: Setting, metric: str) -> list[tuple[Run, Series]]:
    """Its finished runs or, while it has none, those that are under way."""
    runs = [run for run in setting.runs if run.summary] or setting.runs
    pairs = [(run, run.measured.series(metric)) for run in runs]
    return [(run, series) for run, series in pairs if len(series)]


def _block_means(values: np.ndarray, size: int) -> np.ndarray:
    return np.array([block.mean() for block in blocks(values, size)])


def _aligned(seeds: list[tuple[Run, Series]], axis: Axis) -> tuple[np.ndarray, np.ndarray]:
    """Places on the axis that every seed has reached, and a row of values there for each seed."""
    places = [_places(run, series.steps, axis) for run, series in seeds]
    if axis is Axis.STEPS:
        x = reduce(np.intersect1d, places)
    else:
        # The seeds reach a step at different places. Between its own, each is taken as a line.
        start = max(each[0] for each in places)
        end = min(each[-1] for each in places)
        points = min(map(len, places))
        typical = np.mean([each[:points] for each in places], axis=0)
        x = np.unique(typical.clip(start, end)) if start <= end else np.empty(0)
    pairs = zip(places, seeds, strict=True)
    return x, np.array([np.interp(x, own, series.values) for own, (_, series) in pairs])


def _places(run: Run, steps: np.ndarray, axis: Axis) -> np.ndarray:
    """What the run had used before each of these steps."""
    if axis is Axis.STEPS:
        return steps
    key = "num_tokens" if axis is Axis.TOKENS else "step_time"
    series = Series.of(run.measured.metrics, key)
    if not len(series) and steps.any():
        raise InputError(f"--against: {run.name} has not stored its {key}.")
    used = series.values
    if axis is Axis.GPU_HOURS:
        used = np.cumsum(used * _devices(run, series.steps)) / 3600
    return np.interp(steps, np.append(0, series.steps + 1), np.append(0, used))


def _devices(run: Run, steps: np.ndarray) -> np.ndarray:
    """The GPUs or CPU ranks of the job that trained each step. A resume may have changed them."""
    starts = [line for line in attempts.read(run.folder) if line["event"] == "start"]
    manifest = run.folder.read_manifest()
    if not manifest:
        raise InputError(f"--against: {run.name} has lost its manifest.json.")
    devices = np.full(len(steps), manifest["hardware"]["workers"])
    for number, start in enumerate(starts):
        devices[steps >= (start["checkpoint"] if number else 0)] = (
            start.get("gpus") or start["workers"]
        )
    return devices


def _x_label(axis: Axis, runs: list[Run]) -> str:
    if axis is Axis.STEPS:
        return "Step"
    if axis is Axis.TOKENS:
        return "Tokens of prompts and samples"
    manifests = filter(None, (run.folder.read_manifest() for run in runs))
    on_cpu = {manifest["hardware"]["device"] == "cpu" for manifest in manifests}
    names = ["CPU rank-hours" if each else "GPU-hours" for each in sorted(on_cpu)]
    return " or ".join(names)
