"""Puts the model that is trained in the seat of a verifiers agent. Tested with verifiers 0.4.

The library runs the episode, with all its hooks. Its agent is a chat loop in this process, whose
requests go through the library's own server on loopback, and end in a client that waits for our
model's next turn.
"""

import asyncio
from typing import Any

import aiohttp
from verifiers.v1.clients import Client
from verifiers.v1.configs.harness import HarnessConfig
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harness import Harness
from verifiers.v1.interception import InterceptionServer
from verifiers.v1.runtimes import ProgramResult

from rankshift.environments.adapter import TurnReport
from rankshift.samples.task import Message


class WaitingClient(Client):
    """Hands out the messages that the model has not read yet, and waits for its turn."""

    def __init__(self) -> None:
        self.questions: asyncio.Queue[list[Message] | None] = asyncio.Queue()
        self.turns: asyncio.Queue[TurnReport | None] = asyncio.Queue()
        """None says that the model will take no further turn."""
        self.traces: list[Any] = []
        self._messages_read = 0

    async def get_response(self, dialect: Any, body: dict[str, Any], *_: Any, **__: Any) -> Any:
        self.questions.put_nowait(body["messages"][self._messages_read :])
        self._messages_read = len(body["messages"]) + 1
        turn = await self.turns.get()
        if turn is None:
            self.turns.put_nowait(None)
            # The server drops the response of a trace that has stopped.
            self.traces[-1].stop("max_total_tokens")
            turn = TurnReport(0, "")
        completion = _as_completion(turn)
        response = dialect.parse_response(dialect.validate_response(completion))
        response.raw = completion
        return response


def _as_completion(turn: TurnReport) -> dict[str, Any]:
    message = {"role": "assistant", "content": turn.content}
    if turn.reasoning_content:
        message["reasoning_content"] = turn.reasoning_content
    reason = "length" if turn.is_cut_off else "stop"
    return {
        "id": f"turn-{turn.number}",
        "object": "chat.completion",
        "created": 0,
        "model": "policy",
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {
            "prompt_tokens": turn.context_tokens,
            "completion_tokens": turn.tokens,
            "total_tokens": turn.context_tokens + turn.tokens,
        },
    }


class Server(InterceptionServer):
    """The library's server, with a client of ours in place of the one that its config names."""

    def __init__(self, client: Client) -> None:
        super().__init__()
        self._our_client = client

    def _client(self, config: Any) -> Client:
        return self._our_client


class ChatLoop(Harness):
    """Does what the library's `null` harness does for a task without tools, with no program."""

    APPENDS_SYSTEM_PROMPT = True
    SUPPORTS_RESUME = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    def __init__(self) -> None:
        super().__init__(HarnessConfig(id="null"))

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, urls: Any, data: Any
    ) -> Any:
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        if isinstance(prompt, str):
            messages.append({"role": "user", "content": prompt})
        else:
            messages += map(message_to_wire, prompt)
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as http:
            response = await http.post(
                f"{endpoint}/chat/completions",
                json={"model": ctx.model, "messages": messages},
                headers={"Authorization": f"Bearer {secret}"},
            )
            return ProgramResult(int(not response.ok), "", await response.text())
