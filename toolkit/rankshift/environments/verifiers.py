"""A verifiers environment with one agent that answers in text. Tested with verifiers 0.4.

There the environment drives, and calls its agent. So it runs as a task beside the episode.
"""

import asyncio
from contextlib import suppress
from typing import Any

from verifiers.v1.clients import EvalClientConfig

from rankshift.environments.adapter import Adapter, TurnReport
from rankshift.environments.verifiers_agent import ChatLoop, Server, WaitingClient
from rankshift.environments.verifiers_episode import agent_of, load, reward_of, run_episode
from rankshift.environments.verifiers_needs import check_needs, check_needs_no_harness, refuse
from rankshift.environments.verifiers_runtime import Sandboxes
from rankshift.samples.task import Message
from rankshift.tools.observations import text_of_result


class Verifiers(Adapter):
    @classmethod
    def _load_tasks(cls, **config: Any) -> list[str]:
        env, tasks = load(config)
        check_needs(env, tasks)
        check_needs_no_harness(env, tasks)
        return [task.key for task in tasks]

    def __init__(self, **config: Any) -> None:
        """The keywords are those of its `env` section, and the most `tasks` to load."""
        self._env, self._tasks = load(config)
        self._sandboxes = Sandboxes()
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
        return await self._reward()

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
        def seat(agent: Any) -> None:
            agent.harness = ChatLoop()
            agent.interception = server
            # Whoever asks for `subprocess` lets the hooks use this machine.
            if agent_of(self._env)[1].runtime.type != "subprocess":
                self._sandboxes.serve(agent)

        # Nothing is sent there, since the server has a client of ours.
        nowhere = EvalClientConfig(base_url="http://127.0.0.1:0", api_key_var="")
        async with Server(self._client) as server:
            try:
                task = self._tasks[number]
                return await run_episode(self._env, task, nowhere, seat, self._client.traces)
            finally:
                await self._sandboxes.close()

    async def _next_messages(self) -> list[Message] | None:
        """Wait until the environment needs the model. Returns None if it has ended instead."""
        messages = await self._client.questions.get()
        if messages is None:
            await self._reward()
        self._check_needs()
        return messages

    async def _reward(self) -> float:
        assert self._running
        episode = await self._running
        self._check_needs()
        return reward_of(episode, self._client.traces)

    def _check_needs(self) -> None:
        """Refuse what shows only as the episode runs."""
        if self._sandboxes.refusal:
            raise self._sandboxes.refusal
        first, *others = self._client.traces or [None]
        if first and others:
            if first.errors:
                raise RuntimeError(f"{first.errors[0].type}: {first.errors[0].message}")
            raise refuse("several runs of its agent in one episode")
