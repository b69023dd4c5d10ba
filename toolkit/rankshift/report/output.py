"""The files of a report. One replaces an earlier report's, and no other file."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path

from rankshift.errors import InputError
from rankshift.storage.sweep_folder import as_text

MAKER = "rankshift report"
"""What a figure names as its creator."""
# How our page, CSV files, LaTeX table and SVG figure each begin.
_OURS = re.compile(
    rb"<!doctype html>.*<title>rankshift: "
    rb"|[^\n]*_(ci95|std|seeds),runs,missing\r?\n"
    rb"|[^\n]*_mean,[^\n]*_(ci95|std),seeds\r?\n"
    rb"|\\begin\{tabular\}\{l*r+\}\n\\hline\n[^\n]* \$\\pm\$ (95\\% CI|SD) & runs "
    rb"|<\?xml .*<dc:title>" + MAKER.encode() + rb"</dc:title>",
    re.DOTALL,
)
_LARGEST_PDF = 2**26


def check_output(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"--output: {path} is not a file in a folder that exists.")
    if path.exists() and not _is_a_report(path):
        raise InputError(f"{path} is there, and is no report. Choose another name with --output.")


def _is_a_report(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(4096)
            # A PDF names its creator near its end.
            if start.startswith(b"%PDF"):
                return f"/Creator ({MAKER})".encode() in file.read(_LARGEST_PDF)
    except OSError:
        return False
    return not start or bool(_OURS.match(start))


def as_csv(lines: Iterable[Iterable[object]]) -> str:
    file = io.StringIO()
    csv.writer(file).writerows([_inert(value) for value in line] for line in lines)
    return file.getvalue()


def _inert(value: object) -> str:
    """A value as a CSV cell. A spreadsheet would run text that starts like a formula."""
    if value is None:
        return ""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else as_text(value)
