"""Reads CSV and TSV. Every cell stays the text that was written."""

import ast
import csv
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import IO, NamedTuple

from rankshift.data.prompts import Prompt, is_chat
from rankshift.data.rows import MAX_BYTES, TOO_LARGE, Row, RowError, Rows, find_column

_SEPARATORS = ",\t;|"
# A table of one column has no separator, and its cells may hold any of them.
_NO_SEPARATOR = "\x1f"
_TOTALS = {"Total", "TOTAL", "Totals", "Grand Total"}
_TITLE_LINES, _HEADER_LENGTH = 50, 2**16


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def read_table(file: IO[str], key_column: str) -> Rows:
    """The header is the first line that names `key_column`."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_BYTES))
    lines = iter(partial(file.readline, MAX_BYTES + 1), "")
    top: list[str] = []
    for line in islice(lines, _TITLE_LINES):
        top.append(line)
        if len(line) > MAX_BYTES:
            raise RowError(len(top), TOO_LARGE)
    if not (header := _find_header(top, key_column)):
        return
    names, key = header.names, find_column(key_column, header.names)
    name, count = Counter(filter(None, names)).most_common(1)[0]
    if count > 1:
        raise RowError(header.line, f'the header has two columns "{name}". Rename one.')
    padded = f"{header.separator} " in top[header.line - 1]
    total_at = None
    for number, cells in _records(chain(top[header.line :], lines), header, padded):
        is_repeat = [cell.strip(" \ufeff") for cell in cells[: len(names)]] == names
        if is_repeat or not "".join(cells).strip() or cells == ["```"]:
            continue
        if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            raise RowError(
                number,
                f"{len(cells)} cell{'s' * (len(cells) > 1)}, and the header has {len(names)}. "
                f"Put quotes around a cell that holds {header.separator!r} or a line end.",
            )
        # A column without a name is pandas' index.
        row: Row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        if key:
            total_at = number if row[key] in _TOTALS else None
            row[key] = _chat_or_text(row[key])
        yield number, row
    if total_at:
        raise RowError(
            total_at, "the last row looks like a spreadsheet's totals. Delete or move it."
        )


def _chat_or_text(cell: str) -> Prompt:
    """A prompt's cell can hold messages as JSON or, from pandas, as Python."""
    for parse in (json.loads, ast.literal_eval) if cell.startswith("[{") else ():
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if is_chat(chat := parse(cell)):
                return chat
    return cell


def _find_header(top: list[str], key_column: str) -> _Header | None:
    """Without that column it is the first line, so that the error can list what is there."""
    readings = []
    for number, line in enumerate(top, start=1):
        for separator in _SEPARATORS:
            cells = next(
                csv.reader([line[:_HEADER_LENGTH]], delimiter=separator, skipinitialspace=True), []
            )
            names = [cell.strip() for cell in cells]
            while names and not names[-1]:
                names.pop()
            if names:
                readings.append(_Header(number, separator if cells[1:] else _NO_SEPARATOR, names))
    if named := [header for header in readings if find_column(key_column, header.names)]:
        # A title can be the column's name too.
        return next((header for header in named if header.names[1:]), named[0])
    start = (header for header in readings if header.line == readings[0].line)
    return max(start, key=lambda header: len(header.names), default=None)


def _records(
    lines: Iterator[str], header: _Header, padded: bool
) -> Iterator[tuple[int, list[str]]]:
    number, size = header.line + 1, 0
    taken: list[str] = []

    def feed() -> Iterator[str]:
        nonlocal size
        for line in lines:
            taken.append(line)
            if (size := size + len(line)) > MAX_BYTES:
                raise RowError(number, f"{TOO_LARGE} Is a quote left open?")
            yield line

    reader = csv.reader(feed(), delimiter=header.separator, skipinitialspace=padded, strict=True)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if len(taken) > 1:
                raise RowError(number, "a cell opens a quote, and does not close it.") from None
            # A writer that quotes nothing has left a cell that begins with a quotation.
            cells = taken[0].rstrip("\n").split(header.separator)
        yield number, cells
        number, size = number + len(taken), 0
        taken.clear()
