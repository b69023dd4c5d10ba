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

from rankshift.data.prompts import Prompt, is_chat
from rankshift.data.rows import MAX_BYTES, TOO_LARGE, Row, RowError, Rows, find_column

_SEPARATORS = ",\t;|"
# A table of one column has no separator, and its cells may hold any of them.
_NO_SEPARATOR = "\x1f"
_TOTALS = {"Total", "TOTAL", "Totals", "Grand Total"}
_TITLE_LINES, _HEADER_LENGTH = 50, 2**16
_OPEN_QUOTE = "a cell opens a quote, and does not close it."


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    is_padded: bool
    """Whether a space follows each separator."""


def read_table(file: IO[str], key_column: str) -> Rows:
    """The header is the first line that names `key_column`."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_BYTES))
    lines = iter(partial(file.readline, MAX_BYTES + 1), "")
    top = []
    for line in islice(lines, _TITLE_LINES):
        top.append(line)
        if len(line) > MAX_BYTES:
            raise RowError(len(top), TOO_LARGE)
    if not (header := _find_header([line[:_HEADER_LENGTH] for line in top], key_column)):
        return
    names, key = header.names, find_column(key_column, header.names)
    name, count = Counter(filter(None, names)).most_common(1)[0]
    if count > 1:
        raise RowError(header.line, f'the header has two columns "{name}". Rename one.')
    spellings, total_at = {_folded(name): name for name in names}, None
    for number, cells in _records(chain(top[header.line :], lines), header):
        if not "".join(cells).strip() or cells == ["```"]:
            continue
        if not _fits(cells, names):
            raise RowError(
                number,
                f"{len(cells)} cell{'s' * (len(cells) > 1)}, and the header has {len(names)}. "
                f"Put quotes around a cell that holds {header.separator!r} or a line end.",
            )
        # Where files were joined, the header comes again, perhaps in another order.
        if _folded(cells[0]) in spellings and {*map(_folded, cells[: len(names)])} == {*spellings}:
            names = [spellings[_folded(cell)] for cell in cells[: len(names)]]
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
    """A prompt's cell can hold messages as JSON or, from pandas, as Python."""
    for parse in (json.loads, ast.literal_eval) if cell.startswith("[{") else ():
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if is_chat(chat := parse(cell)):
                return chat
    return cell


def _find_header(top: list[str], key_column: str) -> _Header | None:
    """Without that column it is the first line, so that the error can list what is there."""

    def heads_the_rest(header: _Header) -> bool:
        below = csv.reader(top[header.line :], delimiter=header.separator, skipinitialspace=True)
        fits = [_fits(cells, header.names) for cells in below if "".join(cells).strip()]
        return len(header.names) > 1 and 2 * sum(fits) > len(fits)

    readings = [
        header
        for number, line in enumerate(top, start=1)
        for separator in _SEPARATORS
        if (header := _as_header(number, line, separator)).names
    ]
    if named := [header for header in readings if find_column(key_column, header.names)]:
        # A title can name the column too, and so can a prompt in a table of one column.
        near = [header for header in named if header.line <= named[0].line + 4]
        first = max(named, key=lambda header: (-header.line, len(header.names)))
        _check_starts_a_table(header := next(filter(heads_the_rest, near), first), top, key_column)
        return header
    start = (header for header in readings if header.line == readings[0].line)
    return max(start, key=lambda header: len(header.names), default=None)


def _check_starts_a_table(header: _Header, top: list[str], key_column: str) -> None:
    """Below a line as full as itself, it may be a row in which a cell reads like the name."""
    width, rival = len([*filter(None, header.names)]), None
    for number, line in enumerate(top[: header.line - 1], start=1):
        cells = max(([*filter(None, _as_header(0, line, s).names)] for s in _SEPARATORS), key=len)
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


def _as_header(number: int, line: str, separator: str) -> _Header:
    cells, padded = (
        next(csv.reader([line.lstrip(" ")], delimiter=separator, skipinitialspace=skip), [])
        for skip in (True, False)
    )
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return _Header(number, separator if cells[1:] else _NO_SEPARATOR, names, cells != padded)


def _records(lines: Iterator[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    number, size, separator = header.line + 1, 0, header.separator
    taken: list[str] = []

    def feed() -> Iterator[str]:
        nonlocal size
        for line in lines:
            taken.append(line)
            if (size := size + len(line)) > MAX_BYTES:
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
        if taken[1:] and separator == "\t" and all(line.count("\t") == tabs for line in taken):
            raise RowError(number, _OPEN_QUOTE)
        yield number, cells
        number, size = number + len(taken), 0
        taken.clear()


def _with_loose_quotes(
    number: int, line: str, separator: str, parse: Callable[..., Iterator[list[str]]]
) -> list[str]:
    """Spaces follow a closing quote, or a writer that quotes nothing has met a quotation."""
    with suppress(csv.Error):
        return next(parse([re.sub(rf'" +(?={re.escape(separator)}|$)', '"', line)]))
    cells = line.split(separator)
    if any(re.fullmatch(r'\s*".*"\s*', cell) for cell in cells):
        raise RowError(number, 'a quote inside a quoted cell must be doubled, as "".')
    return cells
