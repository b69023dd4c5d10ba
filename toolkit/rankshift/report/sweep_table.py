"""Each setting's results over its seeds, as a table in text, CSV and LaTeX."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rankshift.report.curves import check_metrics
from rankshift.report.findings import goal_of, held_out_curves
from rankshift.report.output import as_csv
from rankshift.report.seeds import Run, Setting, Spread
from rankshift.report.transcript import printable
from rankshift.storage.sweep_folder import as_text

_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": "$\\pm$",
    "\\": "\\textbackslash{}",
    "~": "\\textasciitilde{}",
    "^": "\\textasciicircum{}",
    "<": "\\textless{}",
    ">": "\\textgreater{}",
    "|": "\\textbar{}",
}


@dataclass(frozen=True)
class Result:
    """One metric of one setting."""

    mean: float | None
    spread: float | None
    seeds: int

    @classmethod
    def of(cls, values: list[float], spread: Spread) -> "Result":
        mean = fmean(values) if values else None
        return cls(mean, float(spread.of(values)) if len(values) > 1 else None, len(values))

    def word(self, seeds_of_its_row: int) -> str:
        numbers = [f"{number:.4g}" for number in (self.mean, self.spread) if number is not None]
        fewer = f" (of {self.seeds})" if 0 < self.seeds < seeds_of_its_row else ""
        return (" ± ".join(numbers) or "-") + fewer


@dataclass(frozen=True)
class Row:
    setting: Setting
    results: list[Result]
    missing: list[str]
    """The runs that have a value for none of the metrics."""

    @property
    def seeds(self) -> int:
        return len(self.setting.runs) - len(self.missing)

    def words(self) -> list[str]:
        values = map(as_text, self.setting.values.values())
        results = [result.word(self.seeds) for result in self.results]
        return [*values, *results, f"{self.seeds} of {len(self.setting.runs)}"]


class Table:
    def __init__(
        self, settings: list[Setting], metrics: Sequence[str], last: int, spread: Spread
    ) -> None:
        """A run's value is a key of its summary, or a metric's mean over its `last` steps."""
        runs = [run for setting in settings for run in setting.runs]
        lines = [line for run in runs for line in run.measured.metrics + run.measured.evaluations]
        finished = [run.summary for run in runs if run.summary]
        if finished:
            check_metrics(metrics, finished + lines)
        self.settings = settings
        self.metrics = list(dict.fromkeys(metrics)) or _default_metrics(runs)
        self.last = last
        self.spread = spread
        self.keys = list(settings[0].values)
        self.rows = [self._row(setting) for setting in settings]
        self.missing = [name for row in self.rows for name in row.missing]
        self.alarms = [
            (run.name, finding)
            for run in runs
            for finding in run.measured.findings
            if finding.is_alarm
        ]
        header = [*self.keys, *(f"{metric} ± {spread.label}" for metric in self.metrics), "runs"]
        words = [header] + [row.words() for row in self.rows]
        self.lines = [[on_one_line(word) for word in line] for line in words]

    def _row(self, setting: Setting) -> Row:
        found = [
            [_value(run, metric, self.last) for metric in self.metrics] for run in setting.runs
        ]
        results = [
            Result.of([value for value in column if value is not None], self.spread)
            for column in zip(*found, strict=True)
        ]
        pairs = zip(setting.runs, found, strict=True)
        return Row(setting, results, [run.name for run, values in pairs if set(values) == {None}])

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.lines, strict=True)]
        table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in self.lines]
        notes = [f"missing: {name}" for name in self.missing]
        notes += [f"warning: {name}: {finding.short}" for name, finding in self.alarms]
        return "\n".join(table + [on_one_line(note) for note in notes])

    def csv(self) -> str:
        """With several metrics, each has its own count of seeds."""
        columns = ["mean", self.spread.value, "seeds"][: 3 if len(self.metrics) > 1 else 2]
        names = [f"{metric}_{column}" for metric in self.metrics for column in columns]
        lines: list[list[object]] = [[*self.keys, *names, "runs", "missing"]]
        for row in self.rows:
            line: list[object] = [*row.setting.cells]
            for result in row.results:
                line += [result.mean, result.spread, result.seeds][: len(columns)]
            lines.append([*line, row.seeds, len(row.missing)])
        return as_csv(lines)

    def latex(self) -> str:
        head, *body = (_latex_row(line) for line in self.lines)
        opening = f"\\begin{{tabular}}{{{'l' * len(self.keys)}{'r' * len(self.metrics)}r}}"
        return "\n".join(
            [opening, "\\hline", head, "\\hline", *body, "\\hline", "\\end{tabular}\n"]
        )


def _default_metrics(runs: Sequence[Run]) -> list[str]:
    """What the runs are to improve or, where none has trained, each held-out set's score."""
    trained = [line for run in runs for line in run.measured.metrics]
    if trained:
        return [goal_of(trained)]
    evaluations = [line for run in runs for line in run.measured.evaluations]
    return list(held_out_curves(evaluations)) or ["reward"]


def on_one_line(text: str) -> str:
    return printable(text).replace("\n", " ").replace("\t", " ")


def _latex_row(words: Sequence[str]) -> str:
    return " & ".join(word.translate(str.maketrans(_LATEX)) for word in words) + " \\\\"


def _value(run: Run, metric: str, last: int) -> float | None:
    summary = run.summary
    if not summary:
        return None
    if isinstance(summary.get(metric), int | float):
        return summary[metric]
    steps = run.measured.metrics[-last:]
    # An evaluation's step is the number of steps trained before it. The untrained model's is 0.
    oldest = max(summary["steps"] - last + 1, min(1, summary["steps"]))
    evaluations = [line for line in run.measured.evaluations if line["step"] >= oldest]
    lines = evaluations if metric.startswith("eval_") and evaluations else steps
    values = [line[metric] for line in lines if line.get(metric) is not None]
    return fmean(values) if values else None
