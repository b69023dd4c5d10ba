"""Runs that differ only in their seed, and the spread between them."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np

from rankshift.config import Config, dotted_keys
from rankshift.config.private import label
from rankshift.errors import InputError, did_you_mean
from rankshift.report.curves import Measured
from rankshift.report.verdict import verdict_on
from rankshift.storage import sweep_folder
from rankshift.storage.run_folder import RunFolder
from rankshift.storage.sweep_folder import as_text

# Runs that differ in these alone are repeats of one experiment.
_NO_SETTINGS = (
    "seed",
    "output",
    "tracking.",
    "checkpoint.every",
    "checkpoint.keep",
    "ranks.stall_seconds",
    "ranks.silence_seconds",
    "slurm.",
)


class Spread(StrEnum):
    CI95 = "ci95"
    STD = "std"

    @property
    def label(self) -> str:
        return "95% CI" if self is Spread.CI95 else "SD"

    def of(self, values: Any) -> Any:
        """Along the first axis, which has an entry for each of at least two seeds."""
        count = len(values)
        deviation = np.std(values, axis=0, ddof=1)
        return deviation * t_95(count - 1) / math.sqrt(count) if self is Spread.CI95 else deviation


@functools.cache
def t_95(freedom: int) -> float:
    """Student's two-sided 95% point. With t = sqrt(n) tan a, the density is cos^(n-1) a."""
    edges = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


@dataclass(frozen=True)
class Run:
    name: str
    folder: RunFolder

    @functools.cached_property
    def summary(self) -> dict[str, Any] | None:
        return self.folder.read_final_summary()

    @functools.cached_property
    def measured(self) -> Measured:
        metrics = self.folder.read_metrics()
        return Measured(metrics, self.folder.read_evaluations(), verdict_on(self.folder, metrics))


@dataclass(frozen=True)
class Setting:
    values: dict[str, Any]
    """Of the keys that tell it from the other settings."""
    runs: list[Run]

    @property
    def cells(self) -> list[Any]:
        """Its values for a CSV file, where an empty cell is a number that is not known."""
        return ["null" if value is None else value for value in self.values.values()]

    @property
    def label(self) -> str:
        return ", ".join(f"{key}={as_text(value)}" for key, value in self.values.items())


def settings_in(roots: Sequence[Path], by: Sequence[str] = ()) -> list[Setting]:
    """Group the runs of these folders by the keys `by`, or else by all in which they differ."""
    if len(roots) == 1 and sweep_folder.is_sweep(roots[0]) and not by:
        cells = sweep_folder.cells(roots[0], sweep_folder.read(roots[0]))
        runs = [Run(cell.folder.root.name, cell.folder) for cell in cells]
        grid = [{key: value for key, value in c.values.items() if key != "seed"} for c in cells]
        return _grouped(runs, grid)
    runs = _runs_in(roots)
    configs = [run.folder.read_config() for run in runs]
    values = [_values_of(config) for config in configs]
    inside = _inside_shared_sets(values)
    values = [outer | inner for outer, inner in zip(values, inside, strict=True)]
    for key in by:
        if key not in values[0]:
            raise InputError(f"--by: {key} is no key.{did_you_mean(key, values[0])}")
    keys = list(by) or _differing_keys(values)
    chosen = [{key: each[key] for key in keys} for each in values]
    # Two runs of one setting and one seed differ in something else, such as the code.
    repeats = [as_text([each, config.seed]) for each, config in zip(chosen, configs, strict=True)]
    if len(set(repeats)) < len(repeats):
        if by:
            raise InputError(
                "--by: runs that agree in these keys also share a seed, and so are no repeats of "
                "one experiment. Name the other keys in which they differ, or leave --by out."
            )
        chosen = [each | {"run": run.name} for each, run in zip(chosen, runs, strict=True)]
    return _grouped(runs, chosen)


def _runs_in(roots: Sequence[Path]) -> list[Run]:
    """Each once. Of a sweep, those that have begun: only they have a config."""
    folders: dict[Path, RunFolder] = {}
    for root in roots:
        if sweep_folder.is_sweep(root):
            cells = sweep_folder.cells(root, sweep_folder.read(root))
            found = [cell.folder for cell in cells if cell.folder.read_manifest()]
        else:
            found = [RunFolder.existing(root)]
        folders |= {folder.root.resolve(): folder for folder in found}
    if not folders:
        raise InputError("none of these sweeps' runs has begun, so there is nothing to compare.")
    return [Run(str(folder.root), folder) for folder in folders.values()]


def _values_of(config: Config) -> dict[str, Any]:
    """By dotted key, with a hash in place of any text that may be a secret."""
    dumped = config.model_dump(mode="json")
    values = {}
    for key in dotted_keys():
        value = functools.reduce(dict.__getitem__, key.split("."), dumped)
        values[key] = label(key, value)
    return values


def _inside_shared_sets(values: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each run's keys such as `data.sets.maths.weight`, where all runs name the same sets."""
    inside: list[dict[str, Any]] = [{} for _ in values]
    for key in ("data.sets", "eval.sets"):
        if any(list(each[key]) != list(values[0][key]) for each in values):
            continue
        for outer, inner in zip(values, inside, strict=True):
            for name, settings in outer[key].items():
                inner |= {f"{key}.{name}.{own}": value for own, value in settings.items()}
    return inside


def _differing_keys(values: list[dict[str, Any]]) -> list[str]:
    keys = [key for key in values[0] if key == "slurm.nodes" or not key.startswith(_NO_SETTINGS)]
    # The keys inside the sets say the same as the whole of them, in a label that can be read.
    wholes = {key.rsplit(".", 2)[0] for key in keys if key.count(".") > 2}
    keys = [key for key in keys if key not in wholes]
    return [key for key in keys if any(each[key] != values[0][key] for each in values)]


def _grouped(runs: list[Run], values: list[dict[str, Any]]) -> list[Setting]:
    alike = defaultdict[str, list[int]](list)
    for number, each in enumerate(values):
        alike[as_text(each)].append(number)
    return [Setting(values[each[0]], [runs[n] for n in each]) for each in alike.values()]
