"""How a model writes its tool calls, and how it is shown their results."""

import json
import re
from typing import Any

from rankshift.data.prompts import Message
from rankshift.errors import InputError
from rankshift.models.tokenizer import Tokenizer

_MARK = "RANKSHIFTMARK"
_TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_REMEDY = "Use a model that is trained for tools, or set model.chat_template."


def _as_call(function: Any) -> dict[str, Any] | None:
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        return None
    arguments = function.get("arguments", function.get("parameters")) or {}
    if not isinstance(arguments, dict):
        return None
    # JSON can spell half of a UTF-16 pair, which no tokenizer takes.
    name = name.encode(errors="replace").decode()
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _from_json(text: str) -> dict[str, Any] | None:
    try:
        return _as_call(json.loads(text))
    except (ValueError, RecursionError):
        return None


class ToolFormat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, backend = tokenizer, tokenizer.backend
        added = backend.added_tokens_decoder
        self._ends = [str(added[token]) for token in sorted(tokenizer.eos_ids) if token in added]

    def read(self, ids: list[int], before: list[int]) -> Message:
        """One turn as a message. A call that is not well formed stays in its text."""
        tokenizer = self._tokenizer
        plain = {"role": "assistant", "content": tokenizer.text_of(ids)}
        if not tokenizer.tools:
            return plain
        if getattr(tokenizer.backend, "response_template", None):
            try:
                message = tokenizer.backend.parse_response(
                    ids, prefix=before, tools=tokenizer.tools
                )
            # The model can write anything, and the parser has no error of its own for that.
            except Exception:
                return plain
            calls = [
                _as_call(call.get("function")) for call in message.pop("tool_calls", None) or ()
            ]
            message["content"] = message.get("content") or ""
        else:
            # Qwen's and Hermes' tags, or Llama's bare JSON.
            text = tokenizer.decode(ids[: -1 if ids[-1] in tokenizer.eos_ids else None], False)
            tagged = _TAGGED.findall(text)
            calls = list(map(_from_json, tagged or [plain["content"]]))
            if not tagged and not re.search(r'"(parameters|arguments)"\s*:', text):
                return plain
            message = plain | {"content": _TAGGED.sub("", text).strip() if tagged else ""}
        return message | {"tool_calls": calls} if calls and all(calls) else plain

    def results(self, messages: list[Message], has_ended: bool = True) -> list[int]:
        """The ids between the end of the model's turn and the start of its next.

        They are cut from a made-up chat, so that the real turns are never rendered or tokenised.
        """
        chat = _made_up_chat(messages[0].get("name"))
        *marks, turn = self._tokenizer.render(chat, for_reply=False).split(_MARK)
        ends = [turn.rindex(end) + len(end) for end in self._ends if end in turn]
        turn = turn[: max(ends, default=None) if has_ended else 0]
        after = self._tokenizer.render(chat + messages).split(_MARK, len(marks))[-1]
        if not after.startswith(turn):
            raise InputError(f"the chat template rewrites a turn when results follow. {_REMEDY}")
        return self._tokenizer.encode_rendered(after.removeprefix(turn))

    def check(self) -> None:
        """Refuse a chat template with which no call could be made, read or answered."""
        if not (tokenizer := self._tokenizer).tools:
            self.results([{"role": "user", "content": "Go on."}])
            return
        chat = _made_up_chat(name := tokenizer.tools[0]["function"]["name"])
        if name not in (prompt := tokenizer.render(chat[:1])):
            raise InputError(f"the chat template does not show the model its tools. {_REMEDY}")
        result = {"role": "tool", "name": name, "content": "314159"}
        if result["content"] not in tokenizer.decode(self.results([result]), False):
            raise InputError(f"the chat template does not show a tool's result. {_REMEDY}")
        chat[1]["content"] = ""
        text = tokenizer.render(chat, for_reply=False)
        if _MARK in text and text.startswith(prompt):
            turn = tokenizer.encode_rendered(text.removeprefix(prompt).rstrip())
            if "tool_calls" not in self.read(turn, tokenizer.encode_rendered(prompt)):
                raise InputError(
                    "this model writes tool calls in a form of its own. Save its tokenizer with a "
                    "response_template, which tells transformers how to read them."
                )


def _made_up_chat(tool: str | None) -> list[Message]:
    call = _as_call({"name": tool, "arguments": {"text": _MARK}})
    return [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": _MARK} | ({"tool_calls": [call]} if call else {}),
    ]
