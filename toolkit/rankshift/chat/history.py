"""Renders a whole chat anew: an agent's, or one whose template drops earlier thinking."""

import json
from collections.abc import Sequence

from rankshift.chat import examples, trial
from rankshift.chat.examples import ANSWER, RESULT, THINKING_TURN, THOUGHT, USER_TURN
from rankshift.chat.thinking import ThinkingTags
from rankshift.chat.tokenizer import Tokenizer
from rankshift.data.prompts import template_settings
from rankshift.data.rows import Row
from rankshift.errors import InputError
from rankshift.samples.task import Message, Prompt
from rankshift.samples.turn import Call


class History:
    def __init__(
        self, tokenizer: Tokenizer, thinking: Sequence[ThinkingTags], calling: trial.Calling | None
    ) -> None:
        self._tokenizer = tokenizer
        self._style = calling.style if calling else None
        self._leaves_calls_to_the_text = bool(calling) and self._style is None
        self._knows_thinking = _knows_thinking(tokenizer, thinking[0])

    def ids(self, prompt: Prompt, messages: list[Message], row: Row) -> list[int] | None:
        """The context for the next turn, or None if the turns can stay as they were sampled.

        `messages` are the turns after the prompt, with their replies.
        """
        has_calls = any("tool_calls" in message for message in messages)
        if has_calls and self._style is None:
            return None
        chat = self._tokenizer.as_chat(prompt)
        # A turn that the prompt has begun is in two pieces, which no template can join.
        if chat[-1]["role"] == "assistant":
            return None
        try:
            if not self.drops_thinking(messages[-1]["role"], row):
                return None
            return self._tokenizer.encode([*chat, *self.for_template(messages)], row)
        # A template may refuse what a model has written, such as two calls in one turn.
        except InputError:
            return None

    def drops_thinking(self, replied_by: str, row: Row) -> bool:
        """Whether the template leaves a turn's thinking out once this role has answered it."""
        if not self._knows_thinking:
            return False
        turn = THINKING_TURN
        reply = {"role": replied_by, "content": RESULT}
        if replied_by == "tool" and self._style:
            turn = turn | self._style.turn([examples.CALL])
            reply["name"] = examples.CALL["function"]["name"]
            reply["tool_call_id"] = examples.call_id(0)
        text = self._tokenizer.render([USER_TURN, turn, reply], **template_settings(row))
        return THOUGHT not in text

    def for_template(self, messages: list[Message], keeps_thinking: bool = False) -> list[Message]:
        """Return messages with ids on their calls and results, and with all text kept as text."""
        rendered = []
        ids: list[str] = []
        for message in messages:
            own = self._tokenizer.control_tokens.escape_all(message)
            thinking = own.pop("reasoning_content", "")
            if "tool_calls" in own:
                said = own["content"]
                own = (self._style or examples.CallStyle()).turn(own["tool_calls"])
                own["content"] = said or own["content"]
                ids = [call["id"] for call in own["tool_calls"]]
                if self._leaves_calls_to_the_text:
                    own["content"] += "".join(map(_as_text, own.pop("tool_calls")))
            elif own["role"] == "tool":
                own["tool_call_id"] = ids.pop(0)
            if thinking and keeps_thinking:
                own |= dict.fromkeys(examples.THINKING_KEYS, thinking)
            # gpt-oss's template takes the text before a call for thinking, and refuses both.
            if own["content"] and "tool_calls" in own:
                own.pop("thinking", None)
            rendered.append(own)
        return rendered


def _as_text(call: Call) -> str:
    """Write a call as the templates ask for it that write none themselves."""
    return f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"


def _knows_thinking(tokenizer: Tokenizer, tags: ThinkingTags) -> bool:
    """Any other template takes thinking for a part of the text, and so never drops it."""
    if THOUGHT in trial.rendered(tokenizer, THINKING_TURN):
        return True
    tagged = {"role": "assistant", "content": tags.opening + THOUGHT + tags.closing + ANSWER}
    text = trial.rendered(tokenizer, tagged, USER_TURN)
    return ANSWER in text and THOUGHT not in text
