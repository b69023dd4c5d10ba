"""A report replaces an earlier report, and no other file."""

import re
from pathlib import Path

from rankshift.errors import InputError

# How our page, CSV table and LaTeX table each begin.
_OURS = re.compile(
    rb"<!doctype html>.*<title>rankshift: "
    rb"|[^\n]*_ci95,runs,missing\r?\n"
    rb"|\\begin\{tabular\}\{l*rr\}\n\\hline\n[^\n]* 95\\% CI & runs ",
    re.DOTALL,
)


def check_output(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"--output: {path} is not a file in a folder that exists.")
    if path.exists() and not _is_a_report(path):
        raise InputError(f"{path} is there, and is no report. Choose another name with --output.")


def _is_a_report(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(4096)
    except OSError:
        return False
    return not start or bool(_OURS.match(start))
