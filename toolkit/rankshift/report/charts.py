"""Charts as SVG text, which needs no script and no other file."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby

import numpy as np

from rankshift.report.activity import KINDS, Activity
from rankshift.report.series import Series, blocks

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
_CURVE_WIDTH = 380
_MOST_POINTS = 160
# The margins around a plot.
_LEFT = 56
_RIGHT = 16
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


def svg(label: str, height: float, parts: Sequence[str], width: int = WIDTH) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height:.0f}" role="img" '
        f'aria-label="{escape(label)}" font-family="sans-serif" font-size="12" fill="#222">'
        f"{''.join(parts)}</svg>"
    )


def _framed(
    label: str, plot: list[str], height: float, x_end: float, unit: str, width: int = WIDTH
) -> str:
    """A plot of this height, above an axis from 0 to `x_end`."""
    floor = _TOP + height
    length = width - _LEFT - _RIGHT
    axis = [f'<path d="M{_LEFT} {floor}h{length}" stroke="#888"/>']
    for value in _ticks(0, x_end, whole=unit == "step"):
        axis.append(text(_LEFT + length * value / x_end, floor + 15, f"{value:g}"))
    axis.append(text(_LEFT + length / 2, floor + 30, unit))
    return svg(label, floor + _BOTTOM, plot + axis, width)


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


def curves(
    label: str, series: Sequence[Series], end: int, marks: Sequence[int], is_share: bool
) -> str:
    """Draw each run's values up to step `end`, and a dashed line at each of the `marks`.

    A long run's curve is the mean of neighbouring steps, in a band from their least to their most.
    """
    values = np.array([0, 1]) if is_share else np.concatenate([each.values for each in series])
    # A flat curve needs some room too, even one that lies at 0.
    is_flat = np.ptp(values) <= 1e-3 * abs(values[0])
    margin = (0.1 * abs(values[0]) or 1) if is_flat else 0.05 * np.ptp(values)
    low = values.min() - margin
    high = values.max() + margin
    height = 130
    length = _CURVE_WIDTH - _LEFT - _RIGHT
    end = max(1, end)

    def y_of(value: float) -> float:
        return _TOP + height * (high - value) / (high - low)

    def points(steps: Sequence[float], values: Sequence[float]) -> list[str]:
        pairs = zip(steps, values, strict=True)
        return [f"{_LEFT + length * step / end:.1f},{y_of(value):.1f}" for step, value in pairs]

    plot = []
    for value in _ticks(low, high):
        plot.append(f'<path d="M{_LEFT} {y_of(value):.1f}h{length}" stroke="#eee"/>')
        plot.append(text(_LEFT - 5, y_of(value) + 4, f"{value:.5g}", "end"))
    for number, each in enumerate(series):
        colour = run_colour(number)
        size = max(1, math.ceil(len(each) / _MOST_POINTS))
        steps = [block.mean() for block in blocks(each.steps, size)]
        pieces = blocks(each.values, size)
        if size > 1:
            upper = points(steps, [piece.max() for piece in pieces])
            lower = points(steps, [piece.min() for piece in pieces])
            outline = " ".join(upper + lower[::-1])
            plot.append(f'<polygon points="{outline}" fill="{colour}" fill-opacity="0.2"/>')
        line = points(steps, [piece.mean() for piece in pieces])
        # The first point is given twice, so that a lone one shows as a dot.
        plot.append(
            f'<polyline points="{" ".join(line[:1] + line)}" fill="none" stroke="{colour}" '
            f'stroke-width="{2 if len(line) > 1 else 6}" stroke-linecap="round" '
            'stroke-linejoin="round"/>'
        )
    for step in marks:
        x = _LEFT + length * step / end
        plot.append(f'<path d="M{x:.1f} {_TOP}v{height}" stroke="#b00020" stroke-dasharray="4 3"/>')
    return _framed(label, plot, height, end, "step", _CURVE_WIDTH)


def legend() -> str:
    parts = []
    x = _LEFT
    for kind, colour in COLOURS.items():
        parts.append(f'<rect x="{x}" y="3" width="12" height="12" fill="{colour}"/>')
        parts.append(text(x + 17, 13, kind, "start"))
        x += 32 + 7 * len(kind)
    return svg("Colours", 18, parts)
