"""The rewards that a config can name without a file. They score the answer, not the thinking."""

import importlib
import re
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from itertools import product
from typing import Any

from rankshift.errors import GaveUpError, InputError
from rankshift.samples.turn import Turn
from rankshift.scoring.numbers import (
    final_box,
    final_number,
    reference,
    ungrouped,
    without_latex_spaces,
    written,
)
from rankshift.scoring.unit_tests import unit_tests


def _number_in(text: str) -> Fraction | None:
    """Return a text's final number. math-verify reads it where it is LaTeX in a box."""
    from math_verify import LatexExtractionConfig, parse

    box = final_box(text)
    if not box:
        return final_number(text)
    # A plain number takes milliseconds, so running out of time changes no score.
    for found in parse(box, [LatexExtractionConfig()], "no_fallback"):
        if getattr(found, "is_FiniteSet", False):
            return None
        # Python prints no whole number of many thousand digits, and infinity is no fraction.
        with suppress(ValueError):
            if getattr(found, "is_Number", False):
                return Fraction(str(found))
    return final_number(text)


def gsm8k(completion_answer: list[str], answer: list[Any]) -> list[float | None]:
    """Score 1 when the final number has the value of the `answer` column's, and otherwise 0."""
    return [
        None if value is None else float(_number_in(text) == value)
        for text, value in zip(completion_answer, map(reference, answer), strict=True)
    ]


def _matches(pattern: str, turn: Turn) -> list[re.Match[str]]:
    """Find a pattern in the turn's answer or, if it names a thinking tag, in the whole turn."""
    spelled = pattern.replace("\\", "")
    # Without its first characters a tag is also found in `</?think>`.
    if any(tag.lstrip("<[/") in spelled for tag in turn.thinking_tags):
        return list(re.finditer(pattern, turn.text, re.DOTALL))
    if turn.is_still_thinking:
        return []
    found = list(re.finditer(pattern, turn.answer, re.DOTALL))
    # A pattern may ask for the line break that follows the thinking, as open-r1's do.
    return found or list(re.finditer(pattern, turn.padded_answer or turn.answer, re.DOTALL))


def exact_match(
    completion_turns: list[list[Turn]],
    answer: list[Any],
    pattern: str | None = None,
    ignore_case: bool = False,
) -> list[float | None]:
    """Score 1 when the completion, or the last match of `pattern` in it, is a right answer."""

    def tidy(text: Any) -> str:
        stripped = written(text).strip()
        return stripped.casefold() if ignore_case else stripped

    def accepted(right: Any) -> list[str]:
        choices = right if isinstance(right, list) else [right]
        return [tidy(each) for each in choices]

    def given(turn: Turn) -> str | None:
        if pattern is None:
            return None if turn.is_still_thinking else tidy(turn.answer)
        found = _matches(pattern, turn)
        if not found:
            return None
        last = found[-1]
        text = last[1] if last.re.groups else last[0]
        return tidy(text or "")

    return [
        None if right in (None, "") else float(given(turns[-1]) in accepted(right))
        for turns, right in zip(completion_turns, answer, strict=True)
    ]


def has_format(completion_turns: list[list[Turn]], pattern: str) -> list[float]:
    """Score 1 when `pattern` is in the answer, or in the whole turn if it names a thinking tag."""
    return [1.0 if _matches(pattern, turns[-1]) else 0.0 for turns in completion_turns]


def length(
    completion_ids: list[list[int]],
    limit: int,
    free: int = 0,
    tool_mask: list[list[int]] | None = None,
) -> list[float]:
    """Score 0 up to `free` sampled tokens, and from there down to -1 at `limit`."""
    counts = list(map(sum, tool_mask)) if tool_mask else list(map(len, completion_ids))
    return [-min(1, max(0, count - free) / (limit - free)) for count in counts]


def math_equal(
    completion_answer: list[str], answer: list[Any], seconds: int = 5, latex_only: bool = False
) -> list[float | None]:
    """Score 1 when math-verify finds the completion's result equivalent to the answer."""
    from math_verify import LatexExtractionConfig, parse, verify
    from math_verify.errors import TimeoutException

    reading: dict[str, Any] = {"parsing_timeout": seconds}
    if latex_only:
        latex = LatexExtractionConfig(boxed_match_priority=0, try_extract_without_anchor=False)
        reading |= {"extraction_config": [latex], "extraction_mode": "first_match"}

    def attempt(function: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
        # Its time-out is no Exception, and so gets through.
        with suppress(Exception):
            return function(*arguments, **settings, raise_on_error=True)

    def score(completion: str, right: str) -> float | None:
        right = ungrouped(right.rpartition("####")[2].strip())
        completion = without_latex_spaces(completion)
        if not re.search(r"(?<!\\)\$.*\$|\\boxed|\\[(\[]", right, re.DOTALL):
            right = f"${right}$"
        try:
            gold = attempt(parse, right, parsing_timeout=seconds)
            if not gold:
                return None
            pairs = product(gold, attempt(parse, completion, **reading) or [])
            return float(any(attempt(verify, *pair, timeout_seconds=seconds) for pair in pairs))
        except TimeoutException:
            # Left to math-verify, this would score 0, and so make a score depend on the clock.
            raise GaveUpError(f"math gave up after its args.seconds, {seconds}") from None

    return [
        None if right in (None, "") else score(text, written(right))
        for text, right in zip(completion_answer, answer, strict=True)
    ]


def overlong(
    completion_ids: list[list[int]],
    limit: int,
    buffer: int,
    tool_mask: list[list[int]] | None = None,
) -> list[float]:
    """Score as DAPO does: from 0 down to -1 over the last `buffer` sampled tokens to `limit`."""
    return length(completion_ids, limit, max(0, limit - buffer), tool_mask)


def _strict_gsm8k(text: str, right: str) -> float:
    given = re.findall(r"#### (-?[\d.,]+)", text[-300:])
    return float(bool(given) and given[-1].replace(",", "") == right)


def _last_box(text: str, right: str) -> float | None:
    _, box, rest = text.rpartition("\\boxed")
    return math_equal([box + rest], [right])[0] if box else 0.0


def _answer_line(text: str, right: str) -> dict[str, float]:
    given = re.findall(r"(?i)answer\s*:\s*(.+)", text[-300:])
    is_right = bool(given and math_equal([f"${given[-1].replace('$', '')}$"], [right])[0])
    return {"score": 1.0 if is_right else -1.0, "acc": is_right}


_SOURCES: dict[str, Callable[[str, str], Any]] = {
    "openai/gsm8k": _strict_gsm8k,
    "lighteval/MATH|DigitalLearningGmbH/MATH-lighteval|HuggingFaceH4/MATH-500": _last_box,
    "math|math_dapo|math_dapo_reasoning|aime.*": _answer_line,
    "numina_.*": lambda text, right: math_equal([text], [right])[0],
}


def scorer_for(data_source: Any) -> Callable[[str, str], Any]:
    """Return the function that scores an answer to a row of this source, or refuse the source."""
    for pattern, scorer in _SOURCES.items():
        if re.fullmatch(pattern, str(data_source)):
            return scorer
    raise InputError(
        f"no scorer is built in for the data_source {data_source!r}. Name your own in rewards."
    )


def by_data_source(
    completion_turns: list[list[Turn]], data_source: list[Any], ground_truth: list[Any]
) -> list[Any]:
    """Look for the answer where verl's scorer for the row's source does, and give its scores."""
    scores = []
    for turns, source, right in zip(completion_turns, data_source, ground_truth, strict=True):
        said = "" if turns[-1].is_still_thinking else "\n".join(turn.answer for turn in turns)
        scores.append(scorer_for(source)(said, written(right)))
    return scores


BUILT_IN: dict[str, Callable[..., Any]] = {
    "gsm8k": gsm8k,
    "exact_match": exact_match,
    "format": has_format,
    "length": length,
    "math": math_equal,
    "overlong": overlong,
    "by_data_source": by_data_source,
    "unit_tests": unit_tests,
}


def prepare(name: str, args: dict[str, Any]) -> None:
    """Refuse arguments that could only fail, and import what would count against a time limit."""
    try:
        re.compile(args.get("pattern") or "")
    except (re.error, TypeError) as error:
        raise InputError(f"rewards: the pattern of {name} is not valid: {error}.") from None
    for key in args.keys() & {"free", "limit", "seconds", "buffer"}:
        least = 0 if key == "free" else 1
        if type(args[key]) is not int or args[key] < least:
            raise InputError(f"rewards: {key} of {name} is {args[key]!r}. Give a count.")
    if not isinstance(args.get("latex_only", False), bool):
        raise InputError(f"rewards: latex_only of {name} must be true or false.")
    if name == "length" and args.get("free", 0) >= args["limit"]:
        raise InputError(f"rewards: free of length must be under its limit, {args['limit']}.")
    if name in ("gsm8k", "math", "by_data_source"):
        importlib.import_module("math_verify")
    if name == "unit_tests":
        importlib.import_module("rankshift.sandbox")
