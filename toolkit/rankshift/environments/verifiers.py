"""A verifiers environment with one agent that answers in text. Tested with verifiers 0.4.

There the environment drives, and calls its agent. So it runs as a task beside the episode.
"""

import asyncio
import copy
import functools
import json
from contextlib import suppress
from itertools import islice
from typing import Any

from verifiers.v1.clients import EvalClientConfig, ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

from rankshift.environments.adapter import Adapter, TurnReport
from rankshift.environments.verifiers_agent import NoRuntime, Server, WaitingClient, take_seat
from rankshift.environments.verifiers_needs import (
    check_needs,
    may_use_this_machine,
    refuse,
    refuse_runtime,
)
from rankshift.errors import UnsupportedError, first_line
from rankshift.samples.task import Message
from rankshift.tools.observations import text_of_result

_ENDLESS_TASKS = 10_000


@functools.cache
def _load(settings: str) -> tuple[Any, list[Any]]:
    """Return the environment and its tasks."""
    config = json.loads(settings)
    most = config.pop("tasks", None)
    try:
        env = load_environment(resolve_env_config(config))
    except (ValueError, TypeError, AttributeError, ImportError) as error:
        cause = " ".join(str(error).split()) or first_line(error)
        raise UnsupportedError(f"verifiers cannot load it: {cause}") from None
    if most is None and not env.taskset.bounded:
        most = _ENDLESS_TASKS
    tasks = list(islice(env.taskset, most))
    if not tasks:
        raise UnsupportedError("this verifiers environment has no tasks.")
    check_needs(env, tasks)
    return env, tasks


class Verifiers(Adapter):
    @classmethod
    def _load_tasks(cls, **config: Any) -> list[str]:
        _, tasks = _load(json.dumps(config))
        return [task.key for task in tasks]

    def __init__(self, **config: Any) -> None:
        """The keywords are those of its `env` section, and the most `tasks` to load."""
        self._settings = json.dumps(config)
        env, _ = _load(self._settings)
        ((self._agent_name, agent),) = agent_config_fields(env.config).items()
        self._no_runtime = None if may_use_this_machine(agent) else NoRuntime()
        self._client = WaitingClient()
        self._running: asyncio.Task[Any] | None = None
        self._turn: TurnReport | None = None

    async def reset(self, /, task: int | str, **_: Any) -> list[Message]:
        self._running = asyncio.create_task(self._run_episode(int(float(task))))
        self._running.add_done_callback(lambda _: self._client.questions.put_nowait(None))
        messages = await self._next_messages()
        if messages is None:
            raise RuntimeError("the episode has ended before the model's first turn")
        return messages

    async def __call__(self, text: str) -> str | None:
        turn = self._turn or TurnReport(0, text)
        self._turn = None
        self._client.turns.put_nowait(turn._replace(content=text))
        messages = await self._next_messages()
        if messages is None:
            return None
        if any(message["role"] != "user" for message in messages):
            raise refuse("other messages than the user's between two turns")
        return "\n\n".join(text_of_result(message["content"]) for message in messages)

    async def get_reward(self) -> float:
        # The library also scores a turn that was cut off.
        if self._turn:
            self._client.turns.put_nowait(self._turn)
        self._client.turns.put_nowait(None)
        return (await self._finished_trace()).reward

    async def close(self) -> None:
        if self._running and not self._running.done():
            self._running.cancel()
            await asyncio.wait([self._running])

    def _note_turn(self, turn: TurnReport) -> None:
        self._turn = turn

    async def _end_trial(self) -> None:
        # A reward may count on the model having answered.
        with suppress(RuntimeError):
            await self.get_reward()

    async def _run_episode(self, number: int) -> Any:
        shared, tasks = _load(self._settings)
        server = Server(self._client)

        async def setup(agents: Any) -> None:
            take_seat(getattr(agents, self._agent_name), server, self._no_runtime)
            await type(env).setup(env, agents)

        env = copy.copy(shared)
        env.setup = setup
        # Nothing is sent there, since the server has a client of ours.
        endpoint = EvalClientConfig(base_url="http://127.0.0.1:0", api_key_var="")
        context = ModelContext("policy", endpoint)
        async with server:
            try:
                await env.start()
                return await env.run_episode(
                    tasks[number], context, on_trace=self._client.traces.append
                )
            finally:
                await env.stop()

    async def _next_messages(self) -> list[Message] | None:
        """Wait until the environment needs the model. Returns None if it has ended instead."""
        messages = await self._client.questions.get()
        if messages is None:
            await self._finished_trace()
        self._check_needs()
        return messages

    async def _finished_trace(self) -> Any:
        """The library notes a failure and scores 0. Here it raises, so that the sample is lost."""
        assert self._running
        episode = await self._running
        self._check_needs()
        if not episode.ok:
            errors = [error for trace in self._client.traces for error in trace.errors]
            errors += episode.errors
            raise RuntimeError(f"{errors[0].type}: {errors[0].message}")
        (trace,) = episode.traces
        if trace.is_timeout:
            raise RuntimeError(f"verifiers has stopped the episode: {trace.stop_condition}")
        return trace

    def _check_needs(self) -> None:
        """Refuse what shows only as the episode runs."""
        if self._no_runtime and self._no_runtime.was_used:
            raise refuse_runtime("a hook", self._agent_name)
        first, *others = self._client.traces or [None]
        if first and others:
            if first.errors:
                raise RuntimeError(f"{first.errors[0].type}: {first.errors[0].message}")
            raise refuse("several runs of its agent in one episode")
