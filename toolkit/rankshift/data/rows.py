"""What every reader of data gives, and the limits on one row."""

import functools
import pickle
from collections.abc import Collection, Iterator
from typing import Any

from rankshift.errors import InputError

Row = dict[str, Any]
Rows = Iterator[tuple[int, Row]]
"""Rows, each with the number of its line or, where there are no lines, its own. Both start at 1."""

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 100
TOO_LARGE = "the row is over 16 MiB."
TOO_DEEP = f"the row is nested over {MAX_DEPTH} deep."


class RowError(Exception):
    """Something is wrong at this line or row. Whoever catches it knows the file."""

    def __init__(self, number: int, cause: str) -> None:
        super().__init__(cause)
        self.number = number


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column of that name or, failing that, the only one that differs in case or spaces."""
    return name if name in columns else _find_alike(name, tuple(columns))


@functools.lru_cache(maxsize=256)
def _find_alike(name: str, columns: tuple[str, ...]) -> str | None:
    alike = [column for column in columns if column.strip().casefold() == name.strip().casefold()]
    return alike[0] if len(alike) == 1 else None


def check_limits(row: Row, pickled: bytes) -> None:
    """Refuse a row that is too large or too deep.

    `pickled` holds the row, and perhaps more. It shows at a glance that most rows are fine.
    """
    if len(pickled) > MAX_BYTES and len(pickle.dumps(row)) > MAX_BYTES:
        raise InputError(TOO_LARGE)
    # Each list and dict leaves one of these two bytes.
    if pickled.count(b"]") + pickled.count(b"}") > MAX_DEPTH and _is_too_deep(row):
        raise InputError(TOO_DEEP)


def _is_too_deep(row: Row) -> bool:
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        below = []
        for outer in level:
            for inner in outer.values() if isinstance(outer, dict) else outer:
                if isinstance(inner, (dict, list)):
                    below.append(inner)
        if not below:
            return False
        level = below
    return True
