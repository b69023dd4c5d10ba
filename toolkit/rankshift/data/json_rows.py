"""Reads JSON objects one at a time: a line each, in an array, or wrapped in one object."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from rankshift.data.rows import MAX_BYTES, TOO_DEEP, TOO_LARGE, Row, RowError, Rows, find_column

_CHUNK = 2**20
# Between two rows: white space, commas, comments, code fences, and the marks of joined files.
_BETWEEN = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```).*)*")


def read_json(file: IO[str], key_column: str) -> Rows:
    values = _values(file)
    head = list(islice(values, 2))
    if len(head) == 1:
        line, only = head[0]
        rows = _unwrap(only, key_column)
        if rows:
            head = [(line, row) for row in rows]
    for number, value in chain(head, values):
        if isinstance(value, dict):
            yield number, value
        elif value is not None:
            raise RowError(number, "not a JSON object, with a key for each column.")


def _values(file: IO[str]) -> Iterator[tuple[int, Any]]:
    """Yield each value with its line's number. An array around the values is left out."""
    decode = json.JSONDecoder().raw_decode
    text = ""
    at = 0  # The place in `text` that reading has reached.
    line = 1
    counted = 0  # The place in `text` up to which `line` has counted.
    blank = 0  # How much text has gone by since the last value.
    is_first = True
    in_array = False

    def read_on() -> bool:
        nonlocal text, at, counted
        # Whole lines, so that no comment or number is cut in two.
        more = file.read(max(_CHUNK, len(text) - at)) + file.readline(_CHUNK)
        text = text[at:] + more
        at = 0
        counted = 0
        return bool(more)

    while True:
        at = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", counted, at)
        counted = at
        if at == len(text):
            blank += at
            if blank > MAX_BYTES:
                raise RowError(line, TOO_LARGE)
            if read_on():
                continue
            if in_array:
                raise RowError(line, "the file ends before its array does. Was it cut short?")
            return
        if (is_first and text[at] == "[") or (in_array and text[at] == "]"):
            is_first = False
            in_array = not in_array
            at += 1
            continue
        try:
            value, at = decode(text, at)
        except RecursionError:
            raise RowError(line, TOO_DEEP) from None
        except ValueError as error:
            reason = getattr(error, "msg", str(error)).removesuffix(" at")
            may_go_on = "Unterminated" in reason or getattr(error, "pos", 0) > len(text) - 16
            if may_go_on and len(text) - at > MAX_BYTES:
                raise RowError(line, TOO_LARGE) from None
            if may_go_on and read_on():
                continue
            raise RowError(line, f"not JSON ({reason}).") from None
        is_first = False
        blank = 0
        yield line, value


def _unwrap(only: Any, key_column: str) -> list[Row]:
    """The rows of `{"data": [row, ...]}`, or of columns as pandas writes them."""
    if not isinstance(only, dict):
        return []
    key = find_column(key_column, only)
    if key:
        return _rows_of_columns(only, key)
    lists = [value for value in only.values() if _is_list_of_rows(value, key_column)]
    return lists[0] if len(lists) == 1 else []


def _is_list_of_rows(value: Any, key_column: str) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], dict) and bool(find_column(key_column, value[0]))


def _rows_of_columns(table: dict[str, Any], key: str) -> list[Row]:
    """The rows of an object whose values are columns of one shape, or else none."""
    first = table[key]
    columns = table.values()
    if isinstance(first, dict):
        places: Any = list(first)
        fit = all(isinstance(column, dict) and column.keys() == first.keys() for column in columns)
    elif isinstance(first, list) and first and not isinstance(first[0], dict):
        places = range(len(first))
        fit = all(isinstance(column, list) and len(column) == len(first) for column in columns)
    else:
        return []
    if not fit:
        return []
    rows = []
    for place in places:
        rows.append({name: column[place] for name, column in table.items()})
    return rows
