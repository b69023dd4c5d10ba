"""The rewards that a config can name without a file."""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

_NUMBER = re.compile(
    # A dash after a digit or a word is a subtraction or a hyphen, not a sign.
    r"(?P<sign>(?<![\w)])[-\u2212])?\\?\$?"
    r"(?P<digits>(\d{1,3}(,\d{3})+(?!\d)|\d+)(\.\d+)?|(?<![\w.])\.\d+)"
    r"(/(?P<divisor>0*[1-9]\d*))?",
    re.ASCII,
)
_MARKER = re.compile(r"####|\\boxed\{")


def text_of(completion: str | list[dict[str, str]]) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def final_number(text: str) -> Fraction | None:
    """The first number after the last `####` or `\\boxed{`, or else the last number of all."""
    *before, after = _MARKER.split(text.replace("{,}", ","))
    marked = _NUMBER.search(after) if before else None
    found = marked or next(reversed(list(_NUMBER.finditer(text))), None)
    if found is None or len(found[0]) > 1000:
        return None
    value = Fraction(found["digits"].replace(",", "")) / int(found["divisor"] or 1)
    return -value if found["sign"] else value


def gsm8k(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    """1 when the final number has the value of the `answer` column's, and otherwise 0."""
    expected = [final_number(str(text)) for text in answer]
    return [
        None if value is None else float(final_number(text_of(completion)) == value)
        for completion, value in zip(completions, expected, strict=True)
    ]


BUILT_IN: dict[str, Callable[..., Any]] = {"gsm8k": gsm8k}
