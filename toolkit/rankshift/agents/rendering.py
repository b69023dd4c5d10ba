"""Turns a call's messages into ids, in the model's format and with the call's own tools."""

import inspect
import json
import re
from functools import lru_cache
from typing import Any

from rankshift.agents.calls import ModelCall, RefusedError
from rankshift.agents.tree import Node
from rankshift.chat.format import ChatFormat
from rankshift.data.prompts import template_settings
from rankshift.data.rows import Row
from rankshift.samples.sequence import TokenSequence

_THINKING_SWITCH = "enable_thinking"


@lru_cache(maxsize=256)
def _with_tools(base: ChatFormat, tools_as_json: str) -> ChatFormat:
    """Finding out how a template writes calls takes many renderings."""
    return ChatFormat(base.tokenizer.with_tools(json.loads(tools_as_json)))


class Rendering:
    """That of one call. It raises InputError where the template refuses the call."""

    def __init__(self, base: ChatFormat, call: ModelCall, row: Row) -> None:
        self.format = _with_tools(base, json.dumps(call.tools))
        self._call = call
        self.settings = template_settings(row)
        """For the template: the row's, and the call's own."""
        self.settings.pop("tools", None)
        for name, value in call.template_settings.items():
            if not self._template_has(name):
                raise RefusedError(f"this model's chat template has no setting {name:.60}.")
            self.settings[name] = value
        if call.wants_thinking is not None and self._template_has(_THINKING_SWITCH):
            self.settings[_THINKING_SWITCH] = call.wants_thinking

    def node(self, parent: Node | None, known_messages: int) -> Node:
        """Make the call's node. The first so many messages end with the parent's turn."""
        new = self._call.messages[known_messages:]
        nothing = TokenSequence.given([])
        if parent is None or self._call.continues_last_message:
            return Node(parent, new, reply=nothing, opening=self.whole())
        row = _row_with(self.settings)
        last = parent.sampled
        stop_id = int(last.ids[-1]) if last.ended else None
        reply = TokenSequence.given(self.format.reply_ids(parent.turn, stop_id, new, row))
        has_thinking = any(node.turn.thinking for node in parent.sequence)
        replied_by = "tool" if new and new[-1]["role"] == "tool" else "user"
        if has_thinking and self.format.history.drops_thinking(replied_by, row):
            return Node(parent, new, reply, opening=self.whole())
        return Node(parent, new, reply, opening=None)

    def whole(self) -> TokenSequence:
        """Render all of the call's messages anew."""
        tokenizer = self.format.tokenizer
        messages = self.format.history.for_template(self._call.messages, keeps_thinking=True)
        if tokenizer.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": tokenizer.system_prompt})
        settings = self.settings
        if self._call.continues_last_message:
            settings = settings | {"continue_final_message": True, "add_generation_prompt": False}
        return TokenSequence.given(tokenizer.encode(messages, _row_with(settings)))

    def _template_has(self, name: str) -> bool:
        """Whether this is a variable of the template's own, and none that transformers gives it."""
        backend = self.format.tokenizer.backend
        given = {"messages", *inspect.signature(backend.apply_chat_template).parameters}
        if name in given or name.endswith("_token"):
            return False
        return bool(re.search(rf"\b{re.escape(name)}\b", str(backend.chat_template)))


def _row_with(settings: dict[str, Any]) -> Row:
    return {"chat_template_kwargs": settings}
