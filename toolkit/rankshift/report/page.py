"""One self-contained HTML page about one run, or about several side by side."""

import math
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from rankshift.config import yaml_file
from rankshift.config.private import keep_secrets, public_values
from rankshift.errors import InputError, did_you_mean
from rankshift.report import charts, transcript
from rankshift.report.activity import Activity
from rankshift.report.failures import failures_of, useful_share
from rankshift.report.output import check_output
from rankshift.storage import files
from rankshift.storage.archives import read_groups
from rankshift.storage.run_folder import RunFolder
from rankshift.worker.slow_ranks import slow_ranks

_CURVES = {
    "Reward": "reward",
    "Loss": "loss",
    "KL to the teacher, in nats a token": "teacher_kl",
    "Completion length": "completions/mean_length",
    "Mean age of a token, in versions": "sampling/token_age/mean",
    "Samples handed back": "sampling/handed_back/samples",
    "Gap between sampler and trainer, in nats": "sampling/sampling_logp_difference/mean",
}
_MOVES_SHOWN = 200


def render(template: str, **values: Any) -> str:
    # Everything is escaped, but for the charts, which the template marks as safe.
    templates = Environment(
        loader=PackageLoader("rankshift.report", "."), autoescape=True, undefined=StrictUndefined
    )
    return templates.get_template(template).render(**values)


def write_report(folders: list[RunFolder], output: Path, metric: str = "reward") -> None:
    check_output(output)
    runs = [_describe(folder) for folder in folders]
    axis_s = max((run["activity"].wall_seconds for run in runs if run["activity"]), default=1)
    curves = _curves([run["metrics"] + run["evaluations"] for run in runs], metric)
    page = render(
        "page.html",
        runs=runs,
        charts=charts,
        transcript=transcript,
        axis_s=axis_s,
        curves=curves,
        moves_shown=_MOVES_SHOWN,
    )
    files.write_bytes(output, page.encode(errors="replace"))


def _curves(lines_of_runs: list[list[dict[str, Any]]], metric: str) -> dict[str, str]:
    """A chart, by its title, for `metric` and for each of the usual metrics that the runs have."""
    known = {"reward": None}
    for lines in lines_of_runs:
        for line in lines:
            known |= dict.fromkeys(line)
    if metric not in known:
        raise InputError(f"--metric: the runs have no {metric}.{did_you_mean(metric, known)}")
    titles = dict(_CURVES)
    for key in known:
        held_out = re.fullmatch(r"eval_(?:([\w-]+)_)?reward", key)
        if held_out:
            set_name = held_out[1]
            title = f"Held-out reward: {set_name}" if set_name else "Held-out reward"
            titles[title] = key
    if metric not in titles.values():
        titles[metric] = metric
    curves = {}
    for title, key in titles.items():
        if key in known:
            curves[title] = charts.curves(title, [_points(lines, key) for lines in lines_of_runs])
    return curves


def _describe(folder: RunFolder) -> dict[str, Any]:
    folder.warn_of_lost_samples()
    config = folder.read_config()
    keep_secrets(config)
    spans = folder.read_spans()
    moves = []
    for line in files.read_lines(folder.schedule):
        for move in line["moves"]:
            moves.append(move | {"step": line["step"]})
    samples = [each for group in read_groups(folder.archives()[-1:]) for each in group]
    samples.sort(key=lambda each: -math.inf if each.sample.reward is None else each.sample.reward)
    return {
        "name": str(folder.root),
        "manifest": folder.read_manifest(),
        "summary": folder.read_summary(),
        "metrics": folder.read_metrics(),
        "evaluations": folder.read_evaluations(),
        "activity": Activity(spans) if any(span["name"] == "update" for span in spans) else None,
        "moves": moves,
        "failures": failures_of(folder),
        "useful_share": useful_share(folder),
        "slow_ranks": slow_ranks(spans),
        "samples": {"best": samples[-1], "worst": samples[0]} if samples else {},
        "config": yaml_file.dump(public_values(config)),
    }


def _points(lines: list[dict[str, Any]], key: str) -> list[tuple[int, float]]:
    known = (line for line in lines if line.get(key) is not None)
    return [(line["step"], line[key]) for line in known if math.isfinite(line[key])]
