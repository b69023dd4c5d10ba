"""Which curves a run's page has, and under which titles."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rankshift.errors import InputError, did_you_mean
from rankshift.report import charts
from rankshift.report.findings import Finding, goal_of, held_out_curve, held_out_curves, set_names
from rankshift.report.series import Line, Series

# The page opens with these, and with the held-out curves after the first.
_LEARNING = {
    "reward": "Reward",
    "teacher_kl": "KL to the teacher, in nats a token",
    "entropy": "Entropy, in nats a token",
    "completions/mean_length": "Completion length",
    "completions/clipped_ratio": "Share of samples cut off",
    "frac_reward_zero_std": "Share of flat groups",
    "grad_norm": "Gradient norm",
    "sampling/sampling_logp_difference/mean": "Sampler-trainer gap, in nats",
    "completions/same_ratio": "Share of the commonest answer",
    "loss": "Loss",
}
_FURTHER = {
    "kl": "KL to the reference, in nats a token",
    "tools/mean_turns": "Turns in an episode",
    "tools/mean_sequences": "Sequences in an episode",
    "agent/fork_ratio": "Share of later calls that fork",
    "sampling/token_age/mean": "Mean age of a token, in versions",
    "sampling/handed_back/samples": "Samples handed back",
}
_OF_A_SET = _LEARNING | {"share": "Share of the trained groups"}


class Measured(NamedTuple):
    """What one run brings to the charts."""

    metrics: list[Line]
    evaluations: list[Line]
    findings: list[Finding]

    def series(self, key: str) -> Series:
        is_held_out = any(key in line for line in self.evaluations)
        return Series.of(self.evaluations if is_held_out else self.metrics, key)


def check_metrics(asked: Iterable[str], lines: Iterable[Line]) -> None:
    """Refuse a name that none of these lines has. Runs that have written nothing yet take any."""
    known = {key: None for line in lines for key in line}
    for metric in asked:
        if known and metric not in known:
            raise InputError(f"--metric: the runs have no {metric}.{did_you_mean(metric, known)}")


def title_of(key: str) -> str:
    if key.startswith("sets/") and key.count("/") > 1:
        _, name, own = key.split("/", 2)
        return f"{_OF_A_SET[own]}: {name}" if own in _OF_A_SET else key
    held_out = held_out_curve(key)
    if held_out:
        name, measure = held_out
        return f"Held-out {measure}: {name}" if name else f"Held-out {measure}"
    return (_LEARNING | _FURTHER).get(key, key)


def opening_curves(runs: Sequence[Measured], asked: Sequence[str]) -> dict[str, str]:
    """By title: the metric that the runs are to improve, the held-out ones, and then the others."""
    check_metrics(asked, (line for run in runs for line in run.metrics + run.evaluations))
    goals = [goal_of(run.metrics) for run in runs]
    held_out = held_out_curves([line for run in runs for line in run.evaluations])
    keys = [*goals, *held_out, *_LEARNING, *asked]
    return _drawn(runs, {key: title_of(key) for key in keys})


def curves_by_set(runs: Sequence[Measured]) -> dict[str, dict[str, str]]:
    """For each of `data.sets`, by its name."""
    found = {}
    for name in dict.fromkeys(name for run in runs for name in set_names(run.metrics)):
        keys = [f"sets/{name}/{key}" for key in _OF_A_SET]
        found[name] = _drawn(runs, {key: title_of(key) for key in keys})
    return found


def further_curves(runs: Sequence[Measured], asked: Sequence[str]) -> dict[str, str]:
    return _drawn(runs, {key: title for key, title in _FURTHER.items() if key not in asked})


def _drawn(runs: Sequence[Measured], titles: dict[str, str]) -> dict[str, str]:
    """A chart for each of these metrics that has a value, with a mark where an alarm began."""
    drawn = {}
    last_lines = [line for run in runs for line in run.metrics[-1:] + run.evaluations[-1:]]
    end = max((line["step"] for line in last_lines), default=0)
    for key, title in titles.items():
        series = [run.series(key) for run in runs]
        if not any(map(len, series)):
            continue
        marks = [
            finding.since
            for run in runs
            for finding in run.findings
            if finding.is_alarm and finding.metric == key and finding.since is not None
        ]
        drawn[title] = charts.curves(title, series, end, marks, title.startswith("Share"))
    return drawn
