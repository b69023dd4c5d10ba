"""Charts as SVG text, which needs no script and no other file."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from itertools import chain, groupby

from rankshift.report.activity import KINDS, Activity

COLOURS = {
    "idle": "#e4e4e4",
    "generate": "#0072b2",
    "train": "#e69f00",
    "update": "#333333",
    "switch": "#d55e00",
    "checkpoint": "#009e73",
    "judge": "#cc79a7",
}
WIDTH = 600
# The margins around a plot.
_LEFT = 56
_RIGHT = 14
_TOP = 8
_BOTTOM = 34
_PLOT = WIDTH - _LEFT - _RIGHT
_RUN_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")


def _ticks(low: float, high: float, whole: bool = False) -> Iterator[float]:
    """About five round values between `low` and `high`, for an axis."""
    power = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(n * power for n in (1, 2, 5, 10) if (high - low) / (n * power) <= 6)
    if whole:
        gap = max(1, gap)
    return (n * gap for n in range(math.ceil(low / gap), math.floor(high / gap) + 1))


def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def svg(label: str, height: float, parts: Sequence[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height:.0f}" role="img" '
        f'aria-label="{escape(label)}" font-family="sans-serif" font-size="12" fill="#222">'
        f"{''.join(parts)}</svg>"
    )


def _framed(label: str, plot: list[str], height: float, x_end: float, unit: str) -> str:
    """A plot of this height, above an axis from 0 to `x_end`."""
    floor = _TOP + height
    axis = [f'<path d="M{_LEFT} {floor}h{_PLOT}" stroke="#888"/>']
    for value in _ticks(0, x_end, whole=unit == "step"):
        axis.append(text(_LEFT + _PLOT * value / x_end, floor + 15, f"{value:g}"))
    axis.append(text(_LEFT + _PLOT / 2, floor + 30, unit))
    return svg(label, floor + _BOTTOM, plot + axis)


def timeline(activity: Activity, axis_s: float) -> str:
    """Draw each rank's work in a lane of its own. `axis_s` lets several runs share one scale."""
    ranks, moments = activity.kinds.shape
    lane = max(1.0, min(24.0, 400 / ranks))
    scale = _PLOT * activity.wall_seconds / axis_s / moments
    strokes = dict.fromkeys(KINDS, "")
    labels = []
    for rank, kinds in enumerate(activity.kinds.tolist()):
        middle = _TOP + lane * (rank + 0.5)
        start = 0
        for kind, run in groupby(kinds):
            length = len(list(run))
            x = _LEFT + start * scale
            strokes[KINDS[kind]] += f"M{x:.2f} {middle:.1f}h{length * scale:.2f}"
            start += length
        if rank % math.ceil(14 / lane) == 0:
            labels.append(text(_LEFT - 5, middle + 4, f"rank {rank}", "end"))
    paths = [
        f'<path d="{path}" stroke="{COLOURS[kind]}" stroke-width="{lane * 0.85:.2f}">'
        f"<title>{kind}</title></path>"
        for kind, path in strokes.items()
        if path
    ]
    return _framed("Each rank's work", paths + labels, lane * ranks, axis_s, "seconds")


def split(activity: Activity, axis_s: float) -> str:
    """Draw the ranks in each role over time: trainers below, and rollout ranks above them."""
    ranks, moments = activity.kinds.shape
    height = 70
    width = _PLOT * activity.wall_seconds / axis_s
    outline = f"M{_LEFT} {_TOP + height}"
    for trainers, run in groupby(activity.is_trainer.sum(axis=0).tolist()):
        y = _TOP + height * (1 - trainers / ranks)
        length = len(list(run)) * width / moments
        outline += f"V{y:.1f}h{length:.2f}"
    plot = [
        f'<path d="M{_LEFT} {_TOP}h{width:.1f}v{height}H{_LEFT}" fill="{COLOURS["generate"]}"/>',
        f'<path d="{outline}V{_TOP + height}" fill="{COLOURS["train"]}"/>',
        text(_LEFT - 5, _TOP + 9, str(ranks), "end"),
        text(_LEFT - 5, _TOP + height, "0", "end"),
    ]
    return _framed("Ranks in each role", plot, height, axis_s, "seconds")


def run_colour(number: int) -> str:
    return _RUN_COLOURS[number % len(_RUN_COLOURS)]


def curves(label: str, series: Sequence[Sequence[tuple[int, float]]]) -> str:
    """Draw each run's values by step, on shared axes."""
    every_point = list(chain.from_iterable(series)) or [(0, 0.0)]
    values = [value for _, value in every_point]
    # A flat curve needs some room too, even one that lies at 0.
    margin = 0.05 * (max(values) - min(values)) or 0.05 * abs(values[0]) or 1
    low = min(values) - margin
    high = max(values) + margin
    height = 110
    end = max(1, max(step for step, _ in every_point))

    def y_of(value: float) -> float:
        return _TOP + height * (high - value) / (high - low)

    plot = []
    for value in _ticks(low, high):
        plot.append(f'<path d="M{_LEFT} {y_of(value):.1f}h{_PLOT}" stroke="#eee"/>')
        plot.append(text(_LEFT - 5, y_of(value) + 4, f"{value:.4g}", "end"))
    for number, points in enumerate(series):
        # The first point is given twice, so that a lone one shows as a dot.
        line = [f"{_LEFT + _PLOT * step / end:.1f},{y_of(value):.1f}" for step, value in points]
        plot.append(
            f'<polyline points="{" ".join(line[:1] + line)}" fill="none" stroke-width="2" '
            f'stroke="{run_colour(number)}" stroke-linecap="round" stroke-linejoin="round"/>'
        )
    return _framed(label, plot, height, end, "step")


def legend() -> str:
    parts = []
    for number, (kind, colour) in enumerate(COLOURS.items()):
        x = _LEFT + 78 * number
        parts.append(f'<rect x="{x}" y="3" width="12" height="12" fill="{colour}"/>')
        parts.append(text(x + 17, 13, kind, "start"))
    return svg("Colours", 18, parts)
