"""OpenAI's Chat Completions."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Json

from rankshift.agents.calls import (
    Answer,
    ModelCall,
    RefusedError,
    tool_schema,
    with_results_in_order,
)
from rankshift.agents.dialect import Body, Part, StopTexts, event
from rankshift.config.base import Count, in_a_list
from rankshift.samples.task import Message

_FINISH_REASONS = {
    "end": "stop",
    "stop text": "stop",
    "tool calls": "tool_calls",
    "length": "length",
}


class _Text(Part):
    type: Literal["text"]
    text: str


class _Function(Part):
    name: str
    arguments: Annotated[Json[dict[str, Any]], BeforeValidator(lambda text: text or "{}")]


class _ToolCall(Part):
    id: str = ""
    function: _Function


class _Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text] = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[_ToolCall] = Field(default_factory=list)
    tool_call_id: str = ""

    def for_template(self) -> Message:
        text = self.content
        if not isinstance(text, str):
            text = "\n".join(part.text for part in text)
        role = "system" if self.role == "developer" else self.role
        message: Message = {"role": role, "content": text}
        if role == "tool":
            message["tool_call_id"] = self.tool_call_id
        if role == "assistant" and (self.reasoning_content or self.reasoning):
            message["reasoning_content"] = self.reasoning_content or self.reasoning
        if role == "assistant" and self.tool_calls:
            message["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        return message


class _Signature(Part):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(Part):
    type: Literal["function"]
    function: _Signature


class _StreamOptions(Part):
    include_usage: bool = False


class _PlainText(Part):
    type: Literal["text"]


class ChatCompletion(Body):
    messages: Annotated[list[_Message], Field(min_length=1)]
    model: str = "policy"
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: Annotated[StopTexts, BeforeValidator(in_a_list)] = Field(default_factory=list)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    # Only the values that change nothing.
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    presence_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] = Field(default_factory=dict)
    response_format: _PlainText | None = None
    modalities: list[Literal["text"]] | None = None

    # The run's own sampling holds, since the loss counts on it.
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    seed: Any = None

    # These are for a provider's books, and have no bearing on an answer.
    metadata: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    store: Any = None
    user: Any = None

    @staticmethod
    def error(refusal: RefusedError) -> dict[str, Any]:
        kind = "invalid_request_error"
        return {"error": {"message": str(refusal), "type": kind, "code": refusal.code}}

    def to_call(self) -> ModelCall:
        signatures = [] if self.tool_choice == "none" else [tool.function for tool in self.tools]
        settings = dict(self.chat_template_kwargs)
        wants_thinking = settings.pop("enable_thinking", None)
        if self.reasoning_effort == "none":
            wants_thinking = False
        elif self.reasoning_effort:
            settings["reasoning_effort"] = self.reasoning_effort
        return ModelCall(
            messages=with_results_in_order([each.for_template() for each in self.messages]),
            tools=[tool_schema(s.name, s.description, s.parameters) for s in signatures],
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=tuple(self.stop),
            template_settings=settings,
            wants_thinking=wants_thinking,
            one_tool_at_a_time=not self.parallel_tool_calls,
        )

    def whole(self, answer: Answer) -> dict[str, Any]:
        choice = {
            "index": 0,
            "message": _message(answer),
            "finish_reason": _FINISH_REASONS[answer.ending],
        }
        head = self._head(answer, "chat.completion")
        return head | {"choices": [choice], "usage": _usage(answer)}

    def events(self, answer: Answer) -> str:
        message = _message(answer)
        deltas: list[dict[str, Any]] = [{"role": "assistant"}]
        for name in ("reasoning_content", "content"):
            if message.get(name) is not None:
                deltas.append({name: message[name]})
        for number, call in enumerate(message.get("tool_calls", [])):
            deltas.append({"tool_calls": [{"index": number} | call]})
        choices: list[dict[str, Any]] = [
            {"index": 0, "delta": delta, "finish_reason": None} for delta in deltas
        ]
        choices.append({"index": 0, "delta": {}, "finish_reason": _FINISH_REASONS[answer.ending]})
        head = self._head(answer, "chat.completion.chunk")
        chunks = [head | {"choices": [choice]} for choice in choices]
        if self.stream_options.include_usage:
            chunks.append(head | {"choices": [], "usage": _usage(answer)})
        return "".join(map(event, chunks)) + "data: [DONE]\n\n"

    def _head(self, answer: Answer, kind: str) -> dict[str, Any]:
        # No clock, so that an agent which repeats its answer says the same in each run.
        return {"id": f"chatcmpl-{answer.id}", "object": kind, "created": 0, "model": self.model}


def _message(answer: Answer) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": answer.text}
    if answer.thinking:
        message["reasoning_content"] = answer.thinking
    if answer.tool_calls:
        message["content"] = answer.text or None
        message["tool_calls"] = []
    for number, call in enumerate(answer.tool_calls):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        function = {"name": call["function"]["name"], "arguments": arguments}
        written = {"id": answer.id_of_tool_call(number), "type": "function", "function": function}
        message["tool_calls"].append(written)
    return message


def _usage(answer: Answer) -> dict[str, Any]:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.tokens,
        "total_tokens": answer.prompt_tokens + answer.tokens,
        "completion_tokens_details": {"reasoning_tokens": answer.thinking_tokens},
    }
