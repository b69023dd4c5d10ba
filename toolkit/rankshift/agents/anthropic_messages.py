"""Anthropic's Messages."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rankshift.agents.calls import (
    Answer,
    ModelCall,
    RefusedError,
    tool_schema,
    with_results_in_order,
)
from rankshift.agents.dialect import Body, Part, StopTexts, event
from rankshift.config.base import Count
from rankshift.samples.task import Message

_STOP_REASONS = {
    "end": "end_turn",
    "stop text": "stop_sequence",
    "tool calls": "tool_use",
    "length": "max_tokens",
}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
# One harness begins its system prompt with this. It changes with each call, and is for no model.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Text(Part):
    type: Literal["text"]
    text: str


_Texts = Annotated[list[_Text], BeforeValidator(_as_blocks)]


class _Thinking(Part):
    type: Literal["thinking"]
    thinking: str


class _ToolUse(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Texts = Field(default_factory=list)


_Block = Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


def _joined(blocks: list[Any]) -> str:
    return "\n".join(block.text for block in blocks if isinstance(block, _Text))


class _Message(Part):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[_Block], BeforeValidator(_as_blocks)]

    def for_template(self) -> list[Message]:
        """A user's message holds the tools' results, of which templates want one message each."""
        results = []
        own: Message = {"role": self.role, "content": _joined(self.content)}
        for block in self.content:
            if isinstance(block, _ToolResult):
                text = _joined(block.content)
                results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": text})
            elif isinstance(block, _ToolUse):
                function = {"name": block.name, "arguments": block.input}
                own.setdefault("tool_calls", []).append({"id": block.id, "function": function})
            elif isinstance(block, _Thinking):
                own["reasoning_content"] = block.thinking
        return results if results and not own["content"] else [*results, own]


class _Tool(Part):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class _ToolChoice(Part):
    type: Literal["auto", "none"] = "auto"
    disable_parallel_tool_use: bool = False


class _ThinkingSwitch(Part):
    type: Literal["enabled", "adaptive", "disabled"]


class _OutputConfig(Body):
    effort: str | None = None


class Messages(Body):
    messages: Annotated[list[_Message], Field(min_length=1)]
    model: str = "policy"
    system: _Texts = Field(default_factory=list)
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    max_tokens: Count | None = None
    stop_sequences: StopTexts = Field(default_factory=list)
    stream: bool = False
    thinking: _ThinkingSwitch | None = None
    output_config: _OutputConfig = _OutputConfig()

    # The run's own sampling holds, since the loss counts on it.
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None

    # These are for a provider's books, and have no bearing on an answer.
    cache_control: Any = None
    inference_geo: Any = None
    metadata: Any = None
    service_tier: Any = None

    @staticmethod
    def error(refusal: RefusedError) -> dict[str, Any]:
        kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(refusal)}}

    def to_call(self) -> ModelCall:
        system = _BILLING_LINE.sub("", _joined(self.system))
        messages = [{"role": "system", "content": system}] if system else []
        for message in self.messages:
            messages += message.for_template()
        tools = [] if self.tool_choice.type == "none" else self.tools
        effort = self.output_config.effort
        return ModelCall(
            messages=with_results_in_order(messages),
            tools=[tool_schema(each.name, each.description, each.input_schema) for each in tools],
            max_tokens=self.max_tokens,
            stop=tuple(self.stop_sequences),
            template_settings={"reasoning_effort": effort} if effort else {},
            wants_thinking=self._wants_thinking,
            one_tool_at_a_time=self.tool_choice.disable_parallel_tool_use,
            continues_last_message=messages[-1]["role"] == "assistant",
        )

    @property
    def _wants_thinking(self) -> bool | None:
        return self.thinking.type != "disabled" if self.thinking else None

    def whole(self, answer: Answer) -> dict[str, Any]:
        return {
            "id": f"msg_{answer.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": self._blocks(answer),
            "stop_reason": _STOP_REASONS[answer.ending],
            "stop_sequence": answer.stop_text,
            "usage": {"input_tokens": answer.prompt_tokens, "output_tokens": answer.tokens},
        }

    def _blocks(self, answer: Answer) -> list[dict[str, Any]]:
        blocks: list[dict[str, Any]] = []
        # An agent that has not asked for thinking takes the first block for the text.
        if answer.thinking and self._wants_thinking:
            blocks.append({"type": "thinking", "thinking": answer.thinking, "signature": answer.id})
        if answer.text or not answer.tool_calls:
            blocks.append({"type": "text", "text": answer.text})
        for number, call in enumerate(answer.tool_calls):
            block = {"type": "tool_use", "id": answer.id_of_tool_call(number)}
            function = call["function"]
            blocks.append(block | {"name": function["name"], "input": function["arguments"]})
        return blocks

    def events(self, answer: Answer) -> str:
        whole = self.whole(answer)
        ending = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
        empty: dict[str, Any] = whole | dict.fromkeys(ending) | {"content": []}
        events: list[dict[str, Any]] = [{"type": "message_start", "message": empty}]
        for index, block in enumerate(whole["content"]):
            events += [{"index": index} | each for each in _events_of(block)]
        events.append({"type": "message_delta", "delta": ending, "usage": whole["usage"]})
        events.append({"type": "message_stop"})
        return "".join(event(each, each["type"]) for each in events)


def _events_of(block: dict[str, Any]) -> list[dict[str, Any]]:
    kind = block["type"]
    if kind == "tool_use":
        empty: dict[str, Any] = block | {"input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    else:
        empty = block | {kind: ""}
        delta = {"type": f"{kind}_delta", kind: block[kind]}
    return [
        {"type": "content_block_start", "content_block": empty},
        {"type": "content_block_delta", "delta": delta},
        {"type": "content_block_stop"},
    ]
