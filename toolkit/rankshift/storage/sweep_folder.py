"""A sweep's folder: sweep.json, and a run folder for each cell of its grid."""

import hashlib
import itertools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from rankshift.config.defaults import Defaults, current_defaults, stored_defaults
from rankshift.errors import InputError
from rankshift.storage import files
from rankshift.storage.run_folder import RunFolder

FORMAT = 1
Grid = dict[str, list[Any]]


class Cell(NamedTuple):
    values: dict[str, Any]
    folder: RunFolder


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def is_sweep(root: Path) -> bool:
    return (root / "sweep.json").is_file()


def write(root: Path, grid: Grid) -> None:
    with files.writing(root):
        root.mkdir(parents=True, exist_ok=True)
    stored = {"format": FORMAT, "grid": grid, "defaults": read_defaults(root)}
    files.write_json(root / "sweep.json", stored)


def read(root: Path) -> Grid:
    return _read(root)["grid"]


def read_defaults(root: Path) -> Defaults:
    """The defaults that the sweep began with. A run that joins it later gets them too."""
    return stored_defaults(_read(root)) if is_sweep(root) else current_defaults()


def _read(root: Path) -> dict[str, Any]:
    stored = files.read_json(root / "sweep.json")
    if not isinstance(stored, dict) or not {"format", "grid"} <= stored.keys():
        raise InputError(f"{root} is not a sweep's folder: rankshift did not write its sweep.json.")
    files.check_format(root, stored["format"], FORMAT)
    return stored


def combinations(grid: Grid) -> list[dict[str, Any]]:
    return [dict(zip(grid, row, strict=True)) for row in itertools.product(*grid.values())]


def cells(root: Path, grid: Grid) -> list[Cell]:
    return [Cell(values, RunFolder(root / _name(values))) for values in combinations(grid)]


def _name(values: dict[str, Any]) -> str:
    """A cell's folder name. Only its own values decide it, so a grid can grow or be reordered."""
    exact = ",".join(f"{key}={as_text(value)}" for key, value in sorted(values.items()))
    safe = re.sub(r"[^\w.,=+-]", "_", exact, flags=re.ASCII)[:120]
    if safe == exact:
        return exact
    digest = hashlib.sha256(exact.encode()).hexdigest()
    return f"{safe}-{digest[:8]}"
