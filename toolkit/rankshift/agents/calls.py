"""An agent's call and its answer, in a form that belongs to no SDK."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rankshift.samples.task import Message
from rankshift.samples.turn import Call

MOST_STOP_TEXTS = 16
MOST_STOP_CHARACTERS = 256


class RefusedError(Exception):
    """A call that cannot be answered. The agent gets it as its SDK's own error."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


@dataclass
class ModelCall:
    messages: list[Message]
    """As templates take them. Each content is text, and results follow their calls in order."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    template_settings: dict[str, Any] = field(default_factory=dict)
    """The call is refused if the template lacks one of these."""
    wants_thinking: bool | None = None
    """None leaves it to the template, as does a template that has no switch for it."""
    one_tool_at_a_time: bool = False
    continues_last_message: bool = False


@dataclass
class Answer:
    id: str
    """It follows from the call's seed, so an agent that reads it stays deterministic."""
    text: str
    thinking: str
    tool_calls: list[Call]
    ending: Literal["end", "tool calls", "length", "stop text"]
    stop_text: str | None
    prompt_tokens: int
    tokens: int
    thinking_tokens: int

    def id_of_tool_call(self, number: int) -> str:
        return f"call_{self.id}_{number}"


def tool_schema(name: str, description: str | None, parameters: dict[str, Any] | None) -> Message:
    """Return a tool as templates take it. Some fail on one that lacks a part."""
    parameters = parameters or {"type": "object", "properties": {}}
    if not isinstance(parameters.get("properties", {}), dict):
        raise RefusedError(f"the properties of the tool {name} must be a mapping.")
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def with_results_in_order(messages: list[Message]) -> list[Message]:
    """Put the results of each turn's tool calls in the calls' order, and leave out the ids.

    Agents run tools side by side, and list the results as they come.
    """
    ordered: list[Message] = []
    open_calls: list[Call] = []
    results: list[Message] = []
    for message in [*messages, None]:
        if message and message["role"] == "tool":
            results.append(message)
            continue
        ordered += _match(open_calls, results)
        results = []
        if message:
            open_calls = message.get("tool_calls", [])
            ordered.append(_without_ids(message))
    return ordered


def _match(calls: list[Call], results: list[Message]) -> list[Message]:
    matched = []
    left = list(results)
    for call in calls:
        own = [result for result in left if result["tool_call_id"] == call["id"]]
        if not own:
            raise RefusedError(f"the tool call {call['id']:.80} is not followed by its result.")
        left.remove(own[0])
        name = call["function"]["name"]
        matched.append({"role": "tool", "name": name, "content": own[0]["content"]})
    if left:
        raise RefusedError(f"the result {left[0]['tool_call_id']:.80} follows no such tool call.")
    return matched


def _without_ids(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [{"type": "function", "function": call["function"]} for call in message["tool_calls"]]
    return message | {"tool_calls": calls}
