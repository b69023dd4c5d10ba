"""What every reader of data gives, and the limits on one row."""

from collections.abc import Iterable, Iterator
from typing import Any

Row = dict[str, Any]
Rows = Iterator[tuple[int, Row]]
"""Each with the number of its line or, where there are no lines, of its row. Both start at 1."""

MAX_BYTES, MAX_DEPTH = 16 * 2**20, 100
TOO_LARGE = "the row is over 16 MiB."
TOO_DEEP = f"the row is nested over {MAX_DEPTH} deep."


class RowError(Exception):
    """Something is wrong at this line or row. Whoever catches it knows the file."""

    def __init__(self, number: int, cause: str) -> None:
        super().__init__(cause)
        self.number = number


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """The column of that name or, failing that, the only one that differs in case or spaces."""
    if name in columns:
        return name
    alike = [column for column in columns if column.strip().casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


def is_too_deep(row: Row) -> bool:
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, (dict, list))
        ]
        if not level:
            return False
    return True
