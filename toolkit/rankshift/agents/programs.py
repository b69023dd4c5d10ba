"""The two forms of an agent: a function, in a fork, and a command, in the sandbox."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from rankshift.agents.endpoint import Endpoint
from rankshift.agents.hosted import agent_service
from rankshift.config.agents import AgentConfig
from rankshift.errors import JobError
from rankshift.storage.code import Code
from rankshift.usercode.forks import EnvProcess, EnvProcesses
from rankshift.usercode.helper import DiedError

Scores = dict[str, float | None]


class AgentFailedError(Exception):
    """That costs its sample, and the job goes on."""

    def __init__(self, cause: str, is_by_chance: bool = False) -> None:
        super().__init__(cause)
        self.is_by_chance = is_by_chance
        """Whether the clock or the machine has decided it."""


class Run(NamedTuple):
    """One episode's agent. Both calls block, and each may come from any thread."""

    wait: Callable[[], Scores]
    end: Callable[[], None]
    """It leaves no process behind."""


class Program(Protocol):
    def start(self, columns: dict[str, Any], key: str, seed: int) -> Run: ...

    def stop(self) -> None:
        """End all runs, and start no more."""

    def close(self) -> None:
        """Call it when no thread is left that could be using a run."""


class FunctionAgent:
    def __init__(self, settings: AgentConfig, code: Code, endpoint: Endpoint) -> None:
        self._base_url = endpoint.base_url
        self._processes = EnvProcesses(agent_service(settings), code)

    def start(self, columns: dict[str, Any], key: str, seed: int) -> Run:
        process = self._processes.start()
        wait = partial(self._call, process, columns, key, seed)
        return Run(wait, partial(self._processes.end, process))

    def _call(self, process: EnvProcess, columns: dict[str, Any], key: str, seed: int) -> Scores:
        try:
            return process.ask("run", columns, self._base_url, key, seed, seed=seed, timeout_s=None)
        except JobError as error:
            raise AgentFailedError(str(error), isinstance(error, DiedError)) from None

    def stop(self) -> None:
        self._processes.stop()

    def close(self) -> None:
        self._processes.close()
