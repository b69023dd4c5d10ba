"""Made-up messages. What a chat template makes of them shows its format."""

import json
from typing import Any, NamedTuple

from rankshift.samples.task import Message
from rankshift.samples.turn import Call

# Each is a word that no template has of its own, and that none of them escapes.
QUESTION = "RANKSHIFTQUESTION"
THOUGHT = "RANKSHIFTTHOUGHT"
ANSWER = "RANKSHIFTANSWER"
RESULT = "RANKSHIFTRESULT"

TAG = r"<[^<>\s]{1,40}>|\[[^\[\]\s]{1,40}\]"
"""The pattern of a piece of markup, such as `</think>` or `[INST]`."""

USER_TURN: Message = {"role": "user", "content": QUESTION}
PLAIN_TURN: Message = {"role": "assistant", "content": ANSWER}
# Templates differ in the key from which they take the thinking.
THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")
THINKING_TURN = PLAIN_TURN | dict.fromkeys(THINKING_KEYS, THOUGHT)

_TYPES = {"count": "integer", "digits": "string", "items": "array", "text": "string"}
TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "made_up_tool",
        "description": "Does nothing.",
        "parameters": {
            "type": "object",
            "properties": {
                name: {"type": kind, "description": "Anything."} for name, kind in _TYPES.items()
            },
            "required": [],
        },
    },
}


def call(name: str, arguments: dict[str, Any]) -> Call:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


# The answer's word is the last value, also where a template sorts the keys.
CALL = call("made_up_tool", {"count": 3, "digits": "42", "items": [1, 2], "text": ANSWER})


def call_id(number: int) -> str:
    """Make up an id for a call. Mistral's templates want nine letters or digits."""
    return f"call{number % 10**5:05d}"


class CallStyle(NamedTuple):
    """What a template wants of a message with calls."""

    content: str | None = ""
    arguments_as_json: bool = False

    def turn(self, calls: list[Call]) -> Message:
        """Return an assistant's message that makes these calls, in this style."""
        given = []
        for number, each in enumerate(calls):
            function = dict(each["function"])
            if self.arguments_as_json:
                function["arguments"] = json.dumps(function["arguments"])
            given.append({"id": call_id(number)} | each | {"function": function})
        return {"role": "assistant", "content": self.content, "tool_calls": given}


# DeepSeek's templates need the last three.
CALL_STYLES = (CallStyle(), CallStyle("", True), CallStyle(None, False), CallStyle(None, True))
