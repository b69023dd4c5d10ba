"""One self-contained HTML page about one run, or about several side by side."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from rankshift.config import yaml_file
from rankshift.config.private import keep_secrets, public_values
from rankshift.report import charts, curves
from rankshift.report.activity import Activity
from rankshift.report.failures import failures_of, useful_share
from rankshift.report.output import check_output
from rankshift.report.shown_samples import shown_samples
from rankshift.report.trace import last_steps, recent_spans
from rankshift.report.verdict import verdict_on
from rankshift.storage import files
from rankshift.storage.run_folder import RunFolder
from rankshift.worker.slow_ranks import slow_ranks

_MOVES_SHOWN = 200
# A timeline of more steps than this is a blur, so a longer run's has only its last few.
_MOST_STEPS_IN_A_TIMELINE = 60
_LAST_STEPS = 10
# For all ranks together. It keeps a timeline under 3 MB.
_MOMENTS_IN_A_TIMELINE = 150_000


def render(template: str, **values: Any) -> str:
    # Everything is escaped, but for the charts, which the template marks as safe.
    templates = Environment(
        loader=PackageLoader("rankshift.report", "."), autoescape=True, undefined=StrictUndefined
    )
    return templates.get_template(template).render(**values)


def write_report(folders: list[RunFolder], output: Path, *metrics: str) -> None:
    """`metrics` get a chart beside the usual ones."""
    check_output(output)
    runs = [_describe(folder) for folder in folders]
    measured = [run["measured"] for run in runs]
    page = render(
        "page.html",
        runs=runs,
        charts=charts,
        opening_curves=curves.opening_curves(measured, metrics),
        curves_by_set=curves.curves_by_set(measured),
        further_curves=curves.further_curves(measured, metrics),
        axis_s=_longest_s([run["activity"] for run in runs]),
        timeline_axis_s=_longest_s([run["timeline"] for run in runs]),
        last_steps=_LAST_STEPS,
        moves_shown=_MOVES_SHOWN,
    )
    files.write_bytes(output, page.encode(errors="replace"))


def _longest_s(activities: list[Activity | None]) -> float:
    return max((each.wall_seconds for each in activities if each), default=1)


def _describe(folder: RunFolder) -> dict[str, Any]:
    folder.warn_of_lost_samples()
    config = folder.read_config()
    keep_secrets(config)
    metrics = folder.read_metrics()
    spans, traced_steps = recent_spans(folder)
    activity = None
    timeline = None
    if any(span["name"] == "update" for span in spans):
        activity = Activity(spans)
        moments = min(1200, _MOMENTS_IN_A_TIMELINE // len(activity.kinds))
        is_long = len(metrics) > _MOST_STEPS_IN_A_TIMELINE
        timeline = Activity(last_steps(spans, _LAST_STEPS) if is_long else spans, moments)
    moves = []
    for line in files.read_lines(folder.schedule):
        for move in line["moves"]:
            moves.append(move | {"step": line["step"]})
    return {
        "name": str(folder.root),
        "manifest": folder.read_manifest(),
        "summary": folder.read_final_summary(),
        "steps": len(metrics),
        "measured": curves.Measured(
            metrics, folder.read_evaluations(), verdict_on(folder, metrics)
        ),
        "traced_steps": traced_steps,
        "activity": activity,
        "timeline": timeline,
        "moves": moves,
        "failures": failures_of(folder),
        "useful_share": useful_share(folder),
        "slow_ranks": slow_ranks(spans),
        "samples": shown_samples(folder),
        "config": yaml_file.dump(public_values(config)),
    }
