"""Reads calls in a form that chat/calls.py lacks, with transformers' response templates.

They come second. Those that TRL 1.21 has for the common forms strip a value's indentation, and take
quadratic time on tags that are never closed.
"""

from collections.abc import Iterator
from copy import copy
from importlib.util import find_spec
from typing import Any

import regex
from transformers.utils.chat_parsing import parse_response

from rankshift.chat.calls import CallForm


def published_call_forms(backend: Any, tools: list[dict[str, Any]]) -> Iterator[CallForm]:
    """Yield the tokenizer's own form, and then the one that TRL keeps for its chat template."""
    for template in _response_templates(backend):
        field = template.get("fields", {}).get("tool_calls", {})
        if _pattern(field, "open"):
            yield _call_form(field, tools)


def _response_templates(backend: Any) -> Iterator[dict[str, Any]]:
    yield getattr(backend, "response_template", None) or {}
    if find_spec("trl") is None:
        return
    from trl.chat_template_utils import add_response_schema

    try:
        # It sets an attribute, which an export would save.
        yield add_response_schema(copy(backend)).response_template
    except ValueError:
        return


def _pattern(field: dict[str, Any], side: str) -> str:
    literals = field.get(side, [])
    if isinstance(literals, str):
        literals = [literals]
    return field.get(f"{side}_pattern") or "|".join(map(regex.escape, literals))


def _call_form(field: dict[str, Any], tools: list[Any]) -> CallForm:
    """Make a form from a response template's field for calls.

    The parser gets one call at a time, since a bad call would cost it the good ones too.
    """
    template = {"start_anchor_pattern": r"\A", "fields": {"tool_calls": field}}

    def read(opening: regex.Match[str], body: str, closing: regex.Match[str]) -> list[Any]:
        text = opening[0] + body + closing[0]
        try:
            message = parse_response(text, template, prefix="", tools=tools)
        except KeyError as error:
            raise ValueError(f"the call lacks a part: {error}") from None
        found = message.get("tool_calls", [])
        calls = found if isinstance(found, list) else [found]
        return [call.get("function") if isinstance(call, dict) else None for call in calls]

    closing = _pattern(field, "close")
    return CallForm(_pattern(field, "open"), rf"{closing}|\Z" if closing else r"\Z", read)
