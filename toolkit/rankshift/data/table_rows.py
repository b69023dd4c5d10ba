"""Reads CSV and TSV. Every cell stays the text that was written."""

import ast
import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import IO, NamedTuple

from rankshift.data.prompts import is_chat
from rankshift.data.rows import MAX_BYTES, TOO_LARGE, Row, RowError, Rows, find_column
from rankshift.samples.task import Prompt

_SEPARATORS = ",\t;|"
# A table of one column has no separator, and its cells may hold any of them.
_NO_SEPARATOR = "\x1f"
_TOTALS = {"Total", "TOTAL", "Totals", "Grand Total"}
_TITLE_LINES = 50
_HEADER_LENGTH = 2**16
_OPEN_QUOTE = "a cell opens a quote, and does not close it."


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    is_padded: bool
    """Whether a space follows each separator."""


def read_table(file: IO[str], key_column: str) -> Rows:
    """Read a table's rows. Its header is the first line that names `key_column`."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_BYTES))
    lines = iter(partial(file.readline, MAX_BYTES + 1), "")
    top = []
    for line in islice(lines, _TITLE_LINES):
        top.append(line)
        if len(line) > MAX_BYTES:
            raise RowError(len(top), TOO_LARGE)
    header = _find_header([line[:_HEADER_LENGTH] for line in top], key_column)
    if not header:
        return iter(())
    name, count = Counter(filter(None, header.names)).most_common(1)[0]
    if count > 1:
        raise RowError(header.line, f'the header has two columns "{name}". Rename one.')
    return _rows(chain(top[header.line :], lines), header, key_column)


def _rows(lines: Iterator[str], header: _Header, key_column: str) -> Rows:
    """Yield the rows of the lines below a header."""
    names = header.names
    key = find_column(key_column, names)
    spellings = {_folded(name): name for name in names}
    total_at = None
    for number, cells in _records(lines, header):
        if not "".join(cells).strip() or cells == ["```"]:
            continue
        if not _fits(cells, names):
            noun = "cells" if len(cells) > 1 else "cell"
            raise RowError(
                number,
                f"{len(cells)} {noun}, and the header has {len(names)}. "
                f"Put quotes around a cell that holds {header.separator!r} or a line end.",
            )
        # Where files were joined, the header comes again, perhaps in another order.
        if _folded(cells[0]) in spellings:
            folded = [_folded(cell) for cell in cells[: len(names)]]
            if set(folded) == set(spellings):
                names = [spellings[name] for name in folded]
                continue
        # A column without a name is pandas' index.
        row: Row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        if key:
            total_at = number if len(row) > 1 and row[key] in _TOTALS else None
            row[key] = _chat_or_text(row[key])
        yield number, row
    if total_at:
        raise RowError(total_at, "the last row looks like a spreadsheet's totals. Delete it.")


def _folded(name: str) -> str:
    return name.strip(" \ufeff").casefold()


def _fits(cells: list[str], names: list[str]) -> bool:
    return len(cells) >= len(names) and not "".join(cells[len(names) :]).strip()


def _chat_or_text(cell: str) -> Prompt:
    """Read a prompt's cell, which can hold messages as JSON or, from pandas, as Python."""
    if not cell.startswith("[{"):
        return cell
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            parsed = parse(cell)
            if is_chat(parsed):
                return parsed
    return cell


def _find_header(top: list[str], key_column: str) -> _Header | None:
    """Find the header among a file's first lines.

    Without `key_column` it is the first line, so that the error can list what is there.
    """

    def heads_the_rest(header: _Header) -> bool:
        below = csv.reader(top[header.line :], delimiter=header.separator, skipinitialspace=True)
        rows = [cells for cells in below if "".join(cells).strip()]
        fitting = [cells for cells in rows if _fits(cells, header.names)]
        return len(header.names) > 1 and 2 * len(fitting) > len(rows)

    readings = []
    for number, line in enumerate(top, start=1):
        for separator in _SEPARATORS:
            reading = _as_header(number, line, separator)
            if reading.names:
                readings.append(reading)
    named = [header for header in readings if find_column(key_column, header.names)]
    if not named:
        of_first_line = (header for header in readings if header.line == readings[0].line)
        return max(of_first_line, key=lambda header: len(header.names), default=None)
    # A title can name the column too, and so can a prompt in a table of one column.
    near = [header for header in named if header.line <= named[0].line + 4]
    earliest = max(named, key=lambda header: (-header.line, len(header.names)))
    chosen = next(filter(heads_the_rest, near), earliest)
    _check_starts_a_table(chosen, top, key_column)
    return chosen


def _check_starts_a_table(header: _Header, top: list[str], key_column: str) -> None:
    """Refuse a header below a line that is as full as itself.

    It may be a row in which a cell reads like the column's name.
    """
    width = len(_filled_names(header))
    rival = None
    for number, line in enumerate(top[: header.line - 1], start=1):
        readings = [_as_header(number, line, separator) for separator in _SEPARATORS]
        cells = max(map(_filled_names, readings), key=len)
        is_title = line.startswith("#") or (number == 1 and (width == 1 or " " in line))
        if not line.strip(f'{_SEPARATORS} "\n'):
            rival = None
        elif len(cells) >= width and not (is_title or rival):
            rival = f"line {number} could be the header (found: {', '.join(cells):.200})"
    if rival:
        raise RowError(
            header.line,
            f'a cell reads "{key_column}", but {rival}. Set data.prompt_column, or leave an empty '
            "line below the titles.",
        )


def _filled_names(header: _Header) -> list[str]:
    return [name for name in header.names if name]


def _as_header(number: int, line: str, separator: str) -> _Header:
    """Read a line as if it were a header with this separator."""
    lines = [line.lstrip(" ")]
    cells = next(csv.reader(lines, delimiter=separator, skipinitialspace=True), [])
    padded = next(csv.reader(lines, delimiter=separator, skipinitialspace=False), [])
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    if len(cells) <= 1:
        separator = _NO_SEPARATOR
    return _Header(number, separator, names, is_padded=cells != padded)


def _records(lines: Iterator[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's cells, with the number of its first line."""
    separator = header.separator
    number = header.line + 1
    # The lines that the reader has taken for this record, and their length.
    taken: list[str] = []
    size = 0

    def feed() -> Iterator[str]:
        nonlocal size
        for line in lines:
            taken.append(line)
            size += len(line)
            if size > MAX_BYTES:
                raise RowError(number, f"{TOO_LARGE} Is a quote left open?")
            yield line

    parse = partial(csv.reader, delimiter=separator, skipinitialspace=header.is_padded, strict=True)
    reader = parse(feed())
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(taken) > 1 or "end of data" in str(error):
                raise RowError(number, _OPEN_QUOTE) from None
            cells = _with_loose_quotes(number, taken[0].rstrip("\n"), separator, parse)
        # TSV is often written without quoting. Two stray quotes would then join whole rows.
        tabs = len(header.names) - 1
        if len(taken) > 1 and separator == "\t" and all(line.count("\t") == tabs for line in taken):
            raise RowError(number, _OPEN_QUOTE)
        yield number, cells
        number += len(taken)
        size = 0
        taken.clear()


def _with_loose_quotes(
    number: int, line: str, separator: str, parse: Callable[..., Iterator[list[str]]]
) -> list[str]:
    """Split a line that is not strict CSV.

    Spaces follow a closing quote, or a writer that quotes nothing has met a quotation.
    """
    without_spaces = re.sub(rf'" +(?={re.escape(separator)}|$)', '"', line)
    with suppress(csv.Error):
        return next(parse([without_spaces]))
    cells = line.split(separator)
    if any(re.fullmatch(r'\s*".*"\s*', cell) for cell in cells):
        raise RowError(number, 'a quote inside a quoted cell must be doubled, as "".')
    return cells
