"""The agents that run on this rank, with the endpoint that they call."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path

from rankshift import sandbox
from rankshift.agents.command import CommandAgent
from rankshift.agents.endpoint import Answering, Endpoint
from rankshift.agents.function import FunctionAgent
from rankshift.agents.hosted import columns_of
from rankshift.agents.runs import Program, Scores
from rankshift.agents.warm_up import NoModel
from rankshift.config import Config
from rankshift.errors import JobError
from rankshift.samples.task import Task
from rankshift.storage.code import Code

# An agent's thread only waits for it, and another ends it.
_MOST_THREADS = 2**15


class LiveAgents:
    def __init__(self, config: Config, code: Code) -> None:
        self._resources = ExitStack()
        self._threads = ThreadPoolExecutor(_MOST_THREADS)
        self._is_closed = False
        self._preparing: asyncio.Task[None] | None = None
        self._program: Program
        if config.agent.function:
            self._endpoint = self._resources.enter_context(closing(Endpoint()))
            self._program = FunctionAgent(config.agent, code, self._endpoint.base_url)
            return
        # A socket's path may have only 107 bytes, which a site's TMPDIR can use up.
        folder = tempfile.TemporaryDirectory(prefix="rankshift-endpoint-", dir="/tmp")
        socket_path = Path(self._resources.enter_context(folder), "socket")
        self._endpoint = self._resources.enter_context(closing(Endpoint(socket_path)))
        way_in = sandbox.Endpoint(self._endpoint.port, str(socket_path))
        self._program = CommandAgent(config, code, self._endpoint.base_url, way_in)

    @asynccontextmanager
    async def start(
        self, task: Task, seed: int, episode: Answering
    ) -> AsyncIterator[asyncio.Future[Scores]]:
        """Start an agent. Its key and its processes end with the block."""
        if self._preparing is None:
            self._preparing = asyncio.create_task(self._prepare())
        await asyncio.shield(self._preparing)
        loop = asyncio.get_running_loop()
        columns = columns_of(task.row, task.prompt)
        with self._endpoint.serving(episode) as key:
            run = await loop.run_in_executor(self._threads, self._program.start, columns, key, seed)
            scores = loop.run_in_executor(self._threads, run.wait)
            try:
                yield scores
            finally:
                scores.cancel()
                if self._is_closed:
                    raise JobError("the job is ending.")
                await loop.run_in_executor(self._threads, run.end)

    async def _prepare(self) -> None:
        await self._endpoint.start()
        with self._endpoint.serving(NoModel()) as key:
            loop = asyncio.get_running_loop()
            await loop.run_in_executor(self._threads, self._program.warm_up, key)

    def close(self) -> None:
        """Agents that are under way fail."""
        self._is_closed = True
        self._program.stop()
        self._threads.shutdown(cancel_futures=True)
        self._program.close()
        self._resources.close()
