"""Has the SDKs make a first call before any fork, so that all forks share what that loads.

Otherwise each episode imports their modules and builds their types again.
"""

import asyncio
import sys
from contextlib import suppress
from typing import Any

from rankshift.agents.calls import Answer, ModelCall
from rankshift.chat.examples import CALL, TOOL

_ANSWER = Answer("0", "Hello.", "", [CALL], "tool calls", None, 1, 1, 0)
_REQUEST = {"model": "policy", "max_tokens": 1, "messages": [{"role": "user", "content": "Hello."}]}
_CLIENTS = {"openai": "OpenAI", "anthropic": "Anthropic"}


class NoModel:
    """Stands in for an episode at the endpoint. Nothing is sampled."""

    def accept(self, call: ModelCall) -> asyncio.Future[Answer]:
        answer = asyncio.get_running_loop().create_future()
        answer.set_result(_ANSWER)
        return answer

    def count_tokens(self, call: ModelCall) -> int:
        return 0


def call_with_each_sdk(base_url: str, api_key: str) -> None:
    """Only with those that the user's code has imported."""
    access = {"base_url": base_url, "api_key": api_key, "max_retries": 0}
    for module, name in _CLIENTS.items():
        # It only saves time. If an SDK is broken, the agent's own call will say how.
        with suppress(Exception):
            sdk = sys.modules[module]
            with getattr(sdk, name)(**access) as client:
                _create(module, client)
            asyncio.run(_create_async(module, getattr(sdk, f"Async{name}")(**access)))


def _create(module: str, client: Any) -> Any:
    if module == "openai":
        return client.chat.completions.create(**_REQUEST, tools=[TOOL])
    return client.messages.create(**_REQUEST)


async def _create_async(module: str, client: Any) -> None:
    async with client:
        await _create(module, client)
