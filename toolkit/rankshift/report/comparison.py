"""The files that compare settings over their seeds: a page, tables, and figures with their CSV."""

import re
from collections.abc import Sequence
from pathlib import Path

from rankshift.errors import InputError
from rankshift.printing import log
from rankshift.report.bands import Axis, Curves, curves_of
from rankshift.report.output import as_csv, check_output
from rankshift.report.page import render
from rankshift.report.sweep_table import Table
from rankshift.storage import files


def write_comparison(
    table: Table, page: Path, axes: Sequence[Axis], smooth: int | None
) -> list[Path]:
    """Write the page, with the other files beside it. Returns their paths."""
    # Matplotlib takes a second to load, which no other command should pay.
    from rankshift.report import figure

    if page.suffix in (".csv", ".tex"):
        raise InputError(f"--output: {page} is the page's name. End it in .html.")
    check_output(page)
    contents = {
        page.with_suffix(".csv"): table.csv().encode(errors="replace"),
        page.with_suffix(".tex"): table.latex().encode(),
    }
    drawings = []
    for metric, name in _file_names(table.metrics).items():
        for axis in dict.fromkeys(axes):
            curves = curves_of(table.settings, metric, axis, table.spread, smooth)
            # A key of the summary, such as wall_seconds, has no curve.
            if not curves.bands:
                continue
            stem = f"{page.stem}-{name}-by-{axis}"
            contents[page.with_name(f"{stem}.csv")] = _csv(curves).encode(errors="replace")
            if len(curves.bands) > figure.MOST_BANDS:
                log.warning(
                    f"a figure has room for {figure.MOST_BANDS} settings, so {stem} is only a CSV "
                    "file. To draw some of them, name their runs' folders, with --compare."
                )
                continue
            svg, pdf = figure.draw(curves)
            contents[page.with_name(f"{stem}.svg")] = svg
            contents[page.with_name(f"{stem}.pdf")] = pdf
            drawings.append(svg[svg.index(b"<svg") :].decode())
    html = render("sweep.html", table=table, drawings=drawings)
    contents = {page: html.encode(errors="replace")} | contents
    for path in contents:
        check_output(path)
    for path, content in contents.items():
        files.write_bytes(path, content)
    return list(contents)


def _file_names(metrics: Sequence[str]) -> dict[str, str]:
    """For each metric, a name that no other has, and that LaTeX's includegraphics takes."""
    names: dict[str, str] = {}
    for number, metric in enumerate(metrics):
        name = re.sub(r"\W", "_", metric, flags=re.ASCII)[:100]
        names[metric] = f"{name}-{number}" if name in names.values() else name
    return names


def _csv(curves: Curves) -> str:
    """Exactly the points that are drawn."""
    keys = list(curves.bands[0].setting.values)
    names = [f"{curves.metric}_mean", f"{curves.metric}_{curves.spread}"]
    lines: list[list[object]] = [[*keys, curves.axis.value, *names, "seeds"]]
    for band in curves.bands:
        spreads = [None] * len(band.x) if band.spread is None else band.spread.tolist()
        for point in zip(band.x.tolist(), band.mean.tolist(), spreads, strict=True):
            lines.append([*band.setting.cells, *point, band.seeds])
    return as_csv(lines)
