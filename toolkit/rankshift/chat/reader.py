"""Splits a turn's text into thinking, answer and calls, in one pass from left to right."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import regex

from rankshift.chat import examples
from rankshift.chat.arguments import UNREADABLE, is_too_deep, with_types
from rankshift.chat.calls import CallForm
from rankshift.chat.thinking import ThinkingTags
from rankshift.data.prompts import without_half_pairs
from rankshift.samples.turn import Call, Turn

_NEVER = "(?!)"


def _any_of(patterns: Iterable[str]) -> str:
    return "|".join(f"(?:{pattern})" for pattern in patterns if pattern) or _NEVER


class Reader:
    def __init__(
        self,
        thinking: Sequence[ThinkingTags],
        form: CallForm | None = None,
        tools: Sequence[dict[str, Any]] = (),
        markup: Sequence[str] = (),
    ) -> None:
        """Without a `form` no call is read. `markup` has further tokens that are no one's text."""
        self._form = form
        self._tools = {tool["function"]["name"]: tool["function"] for tool in tools}
        self._closing_of = {tags.opening: tags.closing for tags in thinking}
        self._tags = (*self._closing_of, *self._closing_of.values())
        patterns = [tags.markup for tags in thinking]
        patterns += map(regex.escape, markup)
        if form:
            patterns.append(form.markup)
            # A call whose closing is missing must not swallow the next one.
            self._call_end = regex.compile(
                f"(?P<closed>{form.closing})|{form.opening}", regex.DOTALL
            )
        # Where two of these begin at one place, the earlier one counts.
        kinds = {
            "call": form.opening if form else _NEVER,
            "thinking": _any_of(map(regex.escape, self._closing_of)),
            "markup": _any_of(patterns),
            "closing": _any_of(map(regex.escape, self._closing_of.values())),
        }
        self._next_tag = regex.compile(
            "|".join(f"(?P<{kind}>{pattern})" for kind, pattern in kinds.items()), regex.DOTALL
        )

    def read(self, text: str) -> Turn:
        """Split a turn's text into its parts. It never raises.

        A turn without any markup is its own answer, with its white space.
        """
        turn = Turn(text, thinking_tags=self._tags)
        thoughts: list[str] = []
        answer: list[str] = []
        position = 0
        while True:
            tag = self._next_tag.search(text, position)
            if not tag or tag.end() <= position:
                break
            answer.append(text[position : tag.start()])
            position = tag.end()
            if tag["call"] is not None:
                position = self._read_calls(turn, tag, answer)
            elif tag["thinking"]:
                position = self._read_thinking(turn, tag, thoughts)
            elif tag["closing"]:
                # It was thinking all along. Chat templates, too, cut at the last closing tag.
                thoughts.append(text[turn.thinking_end : tag.start()])
                turn = Turn(text, thinking_end=position, thinking_tags=self._tags)
                answer.clear()
        answer.append(text[position:])
        turn.thinking = "\n\n".join(filter(None, map(str.strip, thoughts)))
        if turn.is_still_thinking:
            turn.calls = []
            turn.unread_calls = 0
        else:
            turn.padded_answer = "".join(answer)
            turn.answer = turn.padded_answer.strip() if position else text
        return turn

    def _read_thinking(self, turn: Turn, opening: regex.Match[str], thoughts: list[str]) -> int:
        """Read the thinking that this tag opens, and return where the text goes on.

        No tag but the closing one means anything in there.
        """
        closing = self._closing_of[opening[0]]
        end = turn.text.find(closing, opening.end())
        turn.is_still_thinking = end < 0
        if turn.is_still_thinking:
            thoughts.append(turn.text[opening.end() :])
            turn.thinking_end = len(turn.text)
        else:
            thoughts.append(turn.text[opening.end() : end])
            turn.thinking_end = end + len(closing)
        return turn.thinking_end

    def _read_calls(self, turn: Turn, opening: regex.Match[str], answer: list[str]) -> int:
        """Read the calls that this tag opens, and return where the text goes on.

        A call that cannot be read is left as text.
        """
        closing = self._call_end.search(turn.text, opening.end())
        if closing and closing["closed"] is not None:
            found = self._calls_between(opening, closing)
            calls = [call for call in found if call]
            if calls:
                turn.calls += calls
                turn.unread_calls += len(found) - len(calls)
                return closing.end()
        turn.unread_calls += 1
        answer.append(opening[0])
        return opening.end()

    def _calls_between(
        self, opening: regex.Match[str], closing: regex.Match[str]
    ) -> list[Call | None]:
        assert self._form
        body = opening.string[opening.end() : closing.start()]
        try:
            return [self._as_call(each) for each in self._form.read(opening, body, closing)]
        except UNREADABLE:
            return []

    def _as_call(self, found: Any) -> Call | None:
        """Return what a form has read as a call, or None if it is not well formed."""
        if not isinstance(found, dict) or not isinstance(found.get("name"), str):
            return None
        arguments = found.get("arguments", found.get("parameters")) or {}
        # OpenAI's interface has the arguments as a string of JSON, and models have learned that.
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments)
            except UNREADABLE:
                return None
        if not isinstance(arguments, dict):
            return None
        name = without_half_pairs(found["name"])
        arguments = with_types(arguments, self._tools.get(name, {}))
        if is_too_deep(arguments):
            return None
        call = examples.call(name, arguments)
        if isinstance(found.get("id"), str) and regex.fullmatch("[A-Za-z0-9]{9}", found["id"]):
            call["id"] = found["id"]
        return call
