"""A sweep's results over its seeds: as text, CSV, LaTeX and HTML."""

import csv
import functools
import io
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

from rankshift.errors import InputError, did_you_mean
from rankshift.report.output import check_output
from rankshift.report.page import render
from rankshift.storage import files, sweep_folder
from rankshift.storage.run_folder import RunFolder
from rankshift.storage.sweep_folder import Cell, as_text

_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "\n": " ",
    "±": "$\\pm$",
    "\\": "\\textbackslash{}",
    "~": "\\textasciitilde{}",
    "^": "\\textasciicircum{}",
    "<": "\\textless{}",
    ">": "\\textgreater{}",
    "|": "\\textbar{}",
}


@dataclass(frozen=True)
class Row:
    settings: list[object]
    values: list[float]
    """A value for each seed that has finished."""
    missing: list[str]

    @property
    def mean(self) -> float | None:
        return fmean(self.values) if self.values else None

    @property
    def margin(self) -> float | None:
        """Half the width of the 95% confidence interval."""
        count = len(self.values)
        return t_95(count - 1) * stdev(self.values) / math.sqrt(count) if count > 1 else None

    def words(self) -> list[str]:
        numbers = [f"{number:.4g}" for number in (self.mean, self.margin) if number is not None]
        result = " ± ".join(numbers) if numbers else "-"
        runs = f"{len(self.values)} of {len(self.values) + len(self.missing)}"
        return [*map(as_text, self.settings), result, runs]


@functools.cache
def t_95(freedom: int) -> float:
    """Student's two-sided 95% point. With t = sqrt(n) tan a, the density is cos^(n-1) a."""
    angles = [(step + 0.5) * math.pi / 2 / 100_000 for step in range(100_000)]
    density = [math.cos(angle) ** (freedom - 1) for angle in angles]
    left = 0.95 * math.fsum(density)
    for angle, mass in zip(angles, density, strict=True):
        left -= mass
        if left <= 0:
            return math.sqrt(freedom) * math.tan(angle)
    raise AssertionError


class Table:
    def __init__(self, root: Path, metric: str, last: int) -> None:
        """A run's value is a key of its summary, or a metric's mean over its `last` steps."""
        grid = sweep_folder.read(root)
        self.root = root
        self.metric = metric
        self.keys = [key for key in grid if key != "seed"]
        alike: defaultdict[str, list[Cell]] = defaultdict(list)
        for cell in sweep_folder.cells(root, grid):
            alike[as_text([cell.values[key] for key in self.keys])].append(cell)
        self.rows = []
        self.missing: list[str] = []
        for cells in alike.values():
            found = {cell.folder.root.name: _value(cell.folder, metric, last) for cell in cells}
            values = [value for value in found.values() if value is not None]
            missing = [name for name, value in found.items() if value is None]
            self.rows.append(Row([cells[0].values[key] for key in self.keys], values, missing))
            self.missing += missing
        header = [*self.keys, f"{metric} ± 95% CI", "runs"]
        self.lines = [header] + [row.words() for row in self.rows]

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.lines, strict=True)]
        table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in self.lines]
        return "\n".join(table + [f"missing: {name}" for name in self.missing])

    def write(self, page: Path) -> list[Path]:
        """Write the page, with the CSV and LaTeX files beside it."""
        contents = {
            page: render("sweep.html", table=self),
            page.with_suffix(".csv"): self._csv(),
            page.with_suffix(".tex"): self._latex(),
        }
        if len(contents) < 3:
            raise InputError(f"--output: {page} is the page's name. End it in .html.")
        for path in contents:
            check_output(path)
        for path, content in contents.items():
            files.write_bytes(path, content.encode())
        return list(contents)

    def _csv(self) -> str:
        file = io.StringIO()
        writer = csv.writer(file)
        writer.writerow(
            [*self.keys, f"{self.metric}_mean", f"{self.metric}_ci95", "runs", "missing"]
        )
        for row in self.rows:
            settings = [_inert(value) for value in row.settings]
            writer.writerow([*settings, row.mean, row.margin, len(row.values), len(row.missing)])
        return file.getvalue()

    def _latex(self) -> str:
        head, *body = (_latex_row(line) for line in self.lines)
        opening = f"\\begin{{tabular}}{{{'l' * len(self.keys)}rr}}"
        return "\n".join(
            [opening, "\\hline", head, "\\hline", *body, "\\hline", "\\end{tabular}\n"]
        )


def _latex_row(words: Sequence[str]) -> str:
    return " & ".join(word.translate(str.maketrans(_LATEX)) for word in words) + " \\\\"


def _inert(value: object) -> str:
    """A value as a CSV cell. A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else as_text(value)


def _value(folder: RunFolder, metric: str, last: int) -> float | None:
    summary = folder.read_summary()
    if not summary:
        return None
    if isinstance(summary.get(metric), int | float):
        return summary[metric]
    steps = folder.read_metrics()[-last:]
    # An evaluation's step is the number of steps trained before it. The untrained model's is 0.
    oldest = max(summary["steps"] - last + 1, min(1, summary["steps"]))
    evaluations = [line for line in folder.read_evaluations() if line["step"] >= oldest]
    lines = evaluations if metric.startswith("eval_") and evaluations else steps
    if not any(metric in line for line in lines):
        known = list(summary)
        for line in steps + evaluations:
            known += line.keys()
        raise InputError(f"--metric: the runs have no {metric}.{did_you_mean(metric, known)}")
    values = [line[metric] for line in lines if line.get(metric) is not None]
    return fmean(values) if values else None
