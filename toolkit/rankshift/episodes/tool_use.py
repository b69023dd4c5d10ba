"""The episode with tools: the model goes on for as long as it calls one."""

from collections.abc import Awaitable, Callable
from typing import Any

from rankshift.episodes.chat import Chat
from rankshift.episodes.sampler import Sampler
from rankshift.samples.sample import Sample
from rankshift.samples.task import Message, Task
from rankshift.tools.functions import Result

CallTool = Callable[[str, dict[str, Any], int], Awaitable[Result]]
"""Gets a tool's name, its arguments and a seed."""


async def use_tools(call_tool: CallTool, task: Task, sampler: Sampler, seed: int) -> Sample:
    chat = Chat(task, sampler, seed)
    while True:
        turn = await chat.sample()
        if not (turn.calls and chat.may_go_on):
            break
        results = await run_calls(call_tool, chat)
        if not chat.add(results):
            break
    return chat.to_sample()


async def run_calls(call_tool: CallTool, chat: Chat) -> list[Message]:
    """Run the calls of the chat's last turn in order, and return their results as messages."""
    messages = []
    for seed, call in enumerate(chat.said[-1].calls, chat.seed):
        name = call["function"]["name"]
        result = await call_tool(name, call["function"]["arguments"], seed)
        messages.append({"role": "tool", "name": name, "content": result.text})
        chat.counts.update(calls=1, failures=result.has_failed)
    return messages
