"""A verifiers environment with one agent that answers in text. Tested with verifiers 0.4.

There the environment drives, and calls its agent. So it runs as a task beside the episode, and
gets an agent that waits for the model's turns.
"""

import asyncio
import functools
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import islice
from types import SimpleNamespace
from typing import Any

from verifiers.v1.agent import Segment
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.graph import MessageNode
from verifiers.v1.trace import AgentInfo, Trace, TraceTask
from verifiers.v1.types import AssistantMessage, UserMessage
from verifiers.v1.utils.loaders import load_environment, resolve_env_config


@functools.cache
def _load(settings: str) -> tuple[Any, list[Any]]:
    config = json.loads(settings)
    most = config.pop("tasks", 10_000)
    env = load_environment(resolve_env_config(config))
    tasks = list(islice(env.taskset, most))
    has_tools = env.taskset.toolsets(env.taskset.config) or tasks[0].toolsets(tasks[0].config)
    if has_tools or tasks[0].NEEDS_CONTAINER or len(agent_config_fields(env.config)) > 1:
        raise ValueError("it needs tool servers, a container or a second agent")
    return env, tasks


class _Agent:
    def __init__(self, config: Any) -> None:
        self._config = config
        self.for_model: asyncio.Queue[str | None] = asyncio.Queue()
        self.from_model: asyncio.Queue[str | None] = asyncio.Queue()

    async def run(self, task: Any) -> Any:
        async with self.interaction(task):
            await self.turn()
        return self.trace

    @asynccontextmanager
    async def interaction(self, task: Any) -> AsyncIterator["_Agent"]:
        self._data, about = task.data, TraceTask(type=type(task).__name__, data=task.data)
        self.trace = Trace(task=about, agent=AgentInfo(config=self._config))
        yield self
        self.trace.is_completed = self.trace.ok = True
        await task.score(self.trace)

    async def turn(self, message: str | None = None) -> Any:
        if not self.trace.nodes:
            parts = self._data.system_prompt, self._data.prompt_text, message
            message = "\n\n".join(filter(None, parts))
        self.for_model.put_nowait(message)
        if (text := await self.from_model.get()) is None:
            self.from_model.put_nowait(None)
            return Segment([], terminated=True)
        for each in (UserMessage(content=message), reply := AssistantMessage(content=text)):
            parent = len(self.trace.nodes) - 1 if self.trace.nodes else None
            self.trace.nodes.append(MessageNode(parent=parent, message=each, sampled=each is reply))
        return Segment([reply])


class Verifiers:
    @staticmethod
    def _prepare(**config: Any) -> tuple[Any, list[Any]]:
        return _load(json.dumps(config))

    def __init__(self, **config: Any) -> None:
        """The keywords are those of its `env` section, and the most `tasks` to load."""
        self._env, self._tasks = self._prepare(**config)

    async def reset(self, /, task: int | str, **_: Any) -> str | None:
        ((name, config),) = agent_config_fields(self._env.config).items()
        self._agent = agent = _Agent(config)
        run = self._env.run(self._tasks[int(task)], SimpleNamespace(**{name: agent}))
        self._running = asyncio.create_task(run)
        self._running.add_done_callback(lambda _: agent.for_model.put_nowait(None))
        return await self._next()

    async def __call__(self, text: str) -> str | None:
        self._agent.from_model.put_nowait(text)
        return await self._next()

    async def get_reward(self) -> float:
        self._agent.from_model.put_nowait(None)
        await self._running
        return self._agent.trace.reward

    async def _next(self) -> str | None:
        if self._running.done() or (text := await self._agent.for_model.get()) is None:
            await self._running
            return None
        return text
