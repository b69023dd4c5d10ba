"""Renders a whole chat anew, for templates that drop the thinking of earlier turns."""

from collections.abc import Callable, Sequence
from typing import Any

from rankshift.chat import examples, trial
from rankshift.chat.examples import ANSWER, RESULT, THINKING_TURN, THOUGHT, USER_TURN
from rankshift.chat.thinking import ThinkingTags
from rankshift.chat.tokenizer import Tokenizer
from rankshift.data.prompts import template_settings, without_half_pairs
from rankshift.data.rows import Row
from rankshift.errors import InputError
from rankshift.samples.task import Message, Prompt


class History:
    def __init__(
        self, tokenizer: Tokenizer, thinking: Sequence[ThinkingTags], calling: trial.Calling | None
    ) -> None:
        self._tokenizer = tokenizer
        self._style = calling.style if calling else None
        self._knows_thinking = _knows_thinking(tokenizer, thinking[0])

    def ids(self, prompt: Prompt, messages: list[Message], row: Row) -> list[int] | None:
        """The context for the next turn, or None if the turns can stay as they were sampled.

        `messages` are the turns after the prompt, with their replies.
        """
        has_calls = any("tool_calls" in message for message in messages)
        if not self._knows_thinking or (has_calls and self._style is None):
            return None
        chat = self._tokenizer.as_chat(prompt)
        # A turn that the prompt has begun is in two pieces, which no template can join.
        if chat[-1]["role"] == "assistant":
            return None
        try:
            if not self._drops_thinking(messages[-1]["role"], row):
                return None
            return self._tokenizer.encode([*chat, *self._for_template(messages)], row)
        # A template may refuse what a model has written, such as two calls in one turn.
        except InputError:
            return None

    def _drops_thinking(self, replied_by: str, row: Row) -> bool:
        turn = THINKING_TURN
        reply = {"role": replied_by, "content": RESULT}
        if replied_by == "tool" and self._style:
            turn = turn | self._style.turn([examples.CALL])
            reply["name"] = examples.CALL["function"]["name"]
            reply["tool_call_id"] = examples.call_id(0)
        text = self._tokenizer.render([USER_TURN, turn, reply], **template_settings(row))
        return THOUGHT not in text

    def _for_template(self, messages: list[Message]) -> list[Message]:
        """Without their thinking, with ids on calls and results, and with all text kept as text."""
        rendered = []
        ids: list[str] = []
        for message in messages:
            own = {key: value for key, value in message.items() if key != "reasoning_content"}
            own = _with_each_text(self._tokenizer.control_tokens.escape, own)
            if "tool_calls" in own and self._style:
                said = own["content"]
                own = self._style.turn(own["tool_calls"])
                own["content"] = said or own["content"]
                ids = [call["id"] for call in own["tool_calls"]]
            elif own["role"] == "tool":
                own["tool_call_id"] = ids.pop(0)
            rendered.append(own)
        return rendered


def _knows_thinking(tokenizer: Tokenizer, tags: ThinkingTags) -> bool:
    """Any other template takes thinking for a part of the text, and so never drops it."""
    if THOUGHT in trial.rendered(tokenizer, THINKING_TURN):
        return True
    tagged = {"role": "assistant", "content": tags.opening + THOUGHT + tags.closing + ANSWER}
    text = trial.rendered(tokenizer, tagged, USER_TURN)
    return ANSWER in text and THOUGHT not in text


def _with_each_text(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {change(key): _with_each_text(change, each) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_each_text(change, each) for each in value]
    if isinstance(value, str):
        return change(without_half_pairs(value))
    return value
