"""The environments that live on this rank, each in a process of its own."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from rankshift.config import Config
from rankshift.data.rows import Row
from rankshift.environments.adapter import TurnReport
from rankshift.environments.hosted import NoRoom, environment_service
from rankshift.environments.waiting_line import WaitingLine
from rankshift.errors import InputError, JobError
from rankshift.samples.task import Prompt
from rankshift.storage.code import Code
from rankshift.tools.functions import Result
from rankshift.tools.observations import with_observation
from rankshift.tools.pool import ToolPool
from rankshift.usercode.forks import EnvProcess, EnvProcesses
from rankshift.usercode.helper import DiedError
from rankshift.usercode.snapshot import Snapshot

T = TypeVar("T")
# A call only waits, so each gets a thread.
_MOST_WAITING = 4096


class LostError(Exception):
    """The environment has failed. That costs its sample, and the job goes on."""


class LiveEnvironments:
    def __init__(
        self,
        config: Config,
        code: Code,
        tools: ToolPool,
        wants_snapshots: bool,
        on_crowded: Callable[[], object],
    ) -> None:
        """`on_crowded` is called when a sample first has to wait for a server's session."""
        self.name = config.tools.environment_name or ""
        """Of their own reward, in the metrics."""
        self.config = config
        self.tools = tools
        self.wants_snapshots = wants_snapshots
        self.processes = EnvProcesses(environment_service(config), code)
        self.line = WaitingLine(config, on_crowded)
        self._threads = ThreadPoolExecutor(_MOST_WAITING)

    @asynccontextmanager
    async def start(self, row: Row, seed: int) -> AsyncIterator["LiveEnvironment"]:
        """Build one, and reset it. Its process ends with the block."""
        environment = LiveEnvironment(self)
        try:
            await environment.reset(row, seed)
            yield environment
        finally:
            if environment.is_live and not self.processes.is_closed:
                await self.in_a_thread(environment.end)

    async def in_a_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    def close(self) -> None:
        """Calls that are under way fail."""
        self.processes.stop()
        self._threads.shutdown(cancel_futures=True)
        self.processes.close()


class LiveEnvironment:
    """One sample's. Its methods raise LostError when it fails."""

    def __init__(self, owner: LiveEnvironments) -> None:
        self._owner = owner
        self._process: EnvProcess | None = None
        self._observation: Prompt = ""

    @property
    def is_live(self) -> bool:
        return self._process is not None

    async def reset(self, row: Row, seed: int) -> None:
        """It waits until its server has room."""

        def attempt() -> Any:
            self._process = self._owner.processes.start()
            answer = self._ask_once("reset", (row, seed), seed)
            if isinstance(answer, NoRoom):
                self.end()
            return answer

        self._observation = await self._when_there_is_room(attempt)

    def prompt(self, row_prompt: Prompt, escape: Callable[[str], str] = str) -> Prompt:
        """The row's prompt, with what `reset` has returned."""
        observation = self._observation
        if isinstance(observation, str):
            observation = escape(observation)
        else:
            observation = [each | {"content": escape(each["content"])} for each in observation]
        return with_observation(row_prompt, observation, self._owner.config.data.system_prompt)

    async def call_tool(self, name: str, arguments: dict[str, Any], seed: int) -> Result:
        """Run one of its methods, or one of `tools.functions`."""
        if name in self._owner.tools.names:
            return await self._owner.tools.call(name, arguments, seed)
        return await self._ask("call", (name, arguments), seed)

    async def reply(self, turn: TurnReport, seed: int) -> str | None:
        """Return its answer to a turn without a tool call. None ends the episode."""
        return await self._ask("reply", (turn,), seed)

    async def finish(
        self, last_turn: TurnReport, seed: int
    ) -> tuple[float | None, Snapshot | None]:
        """Return its own score, and a copy of its attributes if a reward wants that."""
        return await self._ask("finish", (last_turn, self._owner.wants_snapshots), seed)

    def end(self) -> None:
        if self._process:
            self._owner.processes.end(self._process)
        self._process = None

    async def _ask(self, method: str, arguments: tuple[Any, ...], seed: int) -> Any:
        attempt = partial(self._ask_once, method, arguments, seed)
        return await self._when_there_is_room(attempt)

    async def _when_there_is_room(self, attempt: Callable[[], Any]) -> Any:
        return await self._owner.line.call(partial(self._owner.in_a_thread, attempt))

    def _ask_once(self, method: str, arguments: tuple[Any, ...], seed: int) -> Any:
        assert self._process
        config = self._owner.config
        try:
            return self._process.ask(
                method, *arguments, seed=seed, timeout_s=config.tools.timeout_seconds
            )
        except InputError as error:
            raise JobError(f"tools.environment: {error}") from None
        except (JobError, TimeoutError) as error:
            self.end()
            if self._owner.processes.is_closed:
                raise JobError("the job is ending.") from None
            if config.repeats_rollout and isinstance(error, DiedError | TimeoutError):
                raise JobError(
                    f"{str(error).rstrip('.')}. A reproducible run cannot leave an episode to the "
                    "clock or the machine: raise tools.timeout_seconds, or set reproducible=replay."
                ) from None
            raise LostError(str(error)) from None
