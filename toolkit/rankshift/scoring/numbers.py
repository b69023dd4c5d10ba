"""Finds the number that a text gives as its answer."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

# Spreadsheets also set thousands apart with spaces of three kinds, or with apostrophes.
_SPACE = "[ \u00a0\u202f'\u2019]"
_GROUPING = re.compile(rf"(?<=\d){_SPACE}(?=\d{{3}}(?!\d))")
# math-verify 0.9 reads `10\,000` as a product, and `10,\!000` in bold or in `\text` as a name.
_LATEX_GROUPING = re.compile(r"(?<=\d)(,?\\[!,;: ]|\{,\}|~) ?(?=\d{3}(?!\d))")
_BOX = re.compile(r"\\boxed\{([^{}]|\{[^{}]*\}){1,100}\}")
_NUMBER = re.compile(
    # A dash after a digit or a word is a subtraction or a hyphen, not a sign.
    r"(?P<sign>(?<![\w)])[-\u2212])?\\?\$?"
    rf"(?P<digits>((\d{{1,3}}((,|{_SPACE})\d{{3}})+(?!\d)|\d+)(\.\d+)?|(?<![\w.])\.\d+)"
    r"([eE][-+]?\d{1,3}\b)?)(/(?P<divisor>0*[1-9]\d*))?",
    re.ASCII,
)
_PLAIN = re.compile(r"(#### )?([0-9]{1,100})")
_MARKER = re.compile(r"####|\\boxed\{")
# Markdown's `####` opens a numbered step, or words with more text below them.
_HEADING = re.compile(
    r"^#+[ *]*(step \d.*|(?!.*answer)(\d+[.)][ *]+)?[a-z].*(?=\n\s*\S))", re.I | re.MULTILINE
)
_OPERATOR = r" *([-+*/^\u00d7\u00f7\u2212]|x(?= )|\\times|\\cdot|\\div) *[({]*\\?\$?"
_JOINED_BEFORE = re.compile(rf"(\d[)}}]*{_OPERATOR}|(\^|sqrt|\u221a)[({{]?)$")
_JOINED_AFTER = re.compile(rf"{_OPERATOR}\d|\^| *(\\pi|\\sqrt|\u03c0|\u221a)")


def written(value: Any) -> str:
    """Spell a value as a person writes it. Python would print 0.00001 as 1e-05."""
    return f"{Decimal(str(value)):f}" if isinstance(value, float) else str(value)


def without_latex_spaces(text: str) -> str:
    """Remove the marks by which LaTeX sets a number's thousands apart."""
    return _LATEX_GROUPING.sub("", text)


def ungrouped(answer: str) -> str:
    """Remove the spaces, of any kind, that set a reference answer's thousands apart."""
    return _GROUPING.sub("", without_latex_spaces(answer))


def final_box(text: str) -> str | None:
    """Return the last `\\boxed{...}`, if it is short and no `####` follows it."""
    text = without_latex_spaces(_HEADING.sub("", text))
    start = max((marker.start() for marker in _MARKER.finditer(text)), default=0)
    box = _BOX.match(text, start)
    return box[0] if box else None


def final_number(text: str) -> Fraction | None:
    """Return the first number after the last `####` or `\\boxed{`, or else the last of all."""
    return _value(_find(text))


def reference(answer: Any) -> Fraction | None:
    """Return a reference answer's number.

    Returns None if it has none, or if that reads two ways, as `1,5` and `1.234,5` do.
    """
    text = written(answer)
    # Every row is read before step 0, and most end in a bare whole number.
    earlier, _, last = text.rpartition("\n")
    plain = _PLAIN.fullmatch(last)
    if plain and (plain[1] or not earlier):
        return Fraction(int(plain[2]))
    found = _find(text)
    if not found:
        return None
    before = found.string[: found.start()]
    after = found.string[found.end() :]
    if re.search(r"\d[.,]$", before) or re.match(r"[.,]\d", after):
        return None
    return _value(found)


def _find(text: str) -> re.Match[str] | None:
    """Find a text's final number. A part of a heading, or of a larger expression, is no answer."""
    text = _HEADING.sub("", without_latex_spaces(text).replace("{,}", ","))
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    *before, after = _MARKER.split(text)
    # From the marker to the end of its box, or of the line that has a number.
    marked = re.match(r"\D*\d([^{}\n]|\{[^{}\n]*\})*", after) if before else None
    candidates = _NUMBER.finditer(marked[0]) if marked else list(_NUMBER.finditer(text))[-1:]
    for found in candidates:
        just_before = found.string[: found.start()][-16:]
        rest = found.string[found.end() :]
        if not (_JOINED_BEFORE.search(just_before) or _JOINED_AFTER.match(rest)):
            return found
    return None


def _value(found: re.Match[str] | None) -> Fraction | None:
    if found is None or len(found[0]) > 1000:
        return None
    value = Fraction(re.sub(f",|{_SPACE}", "", found["digits"])) / int(found["divisor"] or 1)
    return -value if found["sign"] else value
