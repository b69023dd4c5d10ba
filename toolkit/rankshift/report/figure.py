"""Curves with their bands as SVG and PDF, drawn by Matplotlib. It needs no display."""

import io
import textwrap
import warnings
from typing import Any

from matplotlib import font_manager, rc_context, ticker
from matplotlib.figure import Figure
from matplotlib.text import Text

from rankshift.report import charts
from rankshift.report.bands import Axis, Band, Curves
from rankshift.report.curves import title_of
from rankshift.report.output import MAKER
from rankshift.report.sweep_table import on_one_line

_DASHES = ("solid", "dashed", "dotted", "dashdot")
_COLOURS = 6
MOST_BANDS = _COLOURS * len(_DASHES)
_LABEL_COLUMNS = 72
_LONGEST_LABEL = 4 * _LABEL_COLUMNS
# All else follows the user's matplotlibrc.
_STYLE: dict[Any, Any] = {
    # A user's text stays text, also between dollar signs.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "savefig.bbox": "tight",
    "savefig.pad_inches": 0.05,
    "svg.fonttype": "none",
    # Many publishers refuse Type 3, which is the default.
    "pdf.fonttype": 42,
    # The same runs give the same bytes.
    "svg.hashsalt": MAKER,
}


def draw(curves: Curves) -> tuple[bytes, bytes]:
    """Return the SVG and the PDF."""
    svg = io.BytesIO()
    pdf = io.BytesIO()
    with rc_context(_STYLE), warnings.catch_warnings():
        # In an SVG the reader's own fonts draw the letters.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = _figure(curves)
        figure.savefig(svg, format="svg", metadata={"Creator": MAKER, "Date": None})
        for text in figure.findobj(Text):
            _escape_missing_letters(text)
        figure.savefig(pdf, format="pdf", metadata={"Creator": MAKER, "CreationDate": None})
    return svg.getvalue(), pdf.getvalue()


def _figure(curves: Curves) -> Figure:
    figure = Figure(figsize=(5.5, 3.2))
    axes = figure.add_subplot()
    lines = []
    for number, band in enumerate(curves.bands):
        colour = charts.run_colour(number % _COLOURS)
        marker = "o" if len(band.x) <= 25 else ""
        dashes = _DASHES[number // _COLOURS]
        lines += axes.plot(band.x, band.mean, color=colour, ls=dashes, marker=marker, ms=3)
        if band.spread is not None:
            low = band.mean - band.spread
            high = band.mean + band.spread
            axes.fill_between(band.x, low, high, color=colour, alpha=0.2, linewidth=0)
    smoothed = f"\n(means of {curves.smooth} steps)" if curves.smooth > 1 else ""
    axes.set_ylabel(on_one_line(title_of(curves.metric)) + smoothed)
    axes.set_xlabel(curves.x_label)
    if curves.axis is Axis.STEPS:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    if curves.axis is Axis.TOKENS:
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.grid(color="#eeeeee")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    has_band = any(band.spread is not None for band in curves.bands)
    axes.legend(
        lines,
        [_label(band) for band in curves.bands],
        title=f"Mean ± {curves.spread.label} over seeds" if has_band else None,
        loc="upper left",
        bbox_to_anchor=(0, -0.18),
        alignment="left",
        frameon=False,
        fontsize="small",
        title_fontsize="small",
    )
    return figure


def _label(band: Band) -> str:
    seeds = "1 seed" if band.seeds == 1 else f"{band.seeds} seeds"
    name = on_one_line(band.setting.label)
    if len(name) > _LONGEST_LABEL:
        name = f"{name[: _LONGEST_LABEL // 2]} … {name[-_LONGEST_LABEL // 2 :]}"
    return textwrap.fill(f"{name} ({seeds})" if name else seeds, _LABEL_COLUMNS)


def _escape_missing_letters(text: Text) -> None:
    """A PDF would show the same box for each letter that its font lacks."""
    font = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
    missing = {each for each in text.get_text() if not font.get_char_index(ord(each))} - {"\n"}
    text.set_text(text.get_text().translate({ord(each): ascii(each)[1:-1] for each in missing}))
