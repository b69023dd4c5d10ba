"""The user's `agent.function`, as its rank sees it: a fork for each episode."""

from functools import partial
from typing import Any

from rankshift.agents.hosted import agent_service
from rankshift.agents.runs import AgentFailedError, Run, Scores
from rankshift.config.agents import AgentConfig
from rankshift.errors import JobError
from rankshift.storage.code import Code
from rankshift.usercode.forks import EnvProcess, EnvProcesses
from rankshift.usercode.helper import DiedError


class FunctionAgent:
    def __init__(self, settings: AgentConfig, code: Code, base_url: str) -> None:
        self._base_url = base_url
        self._processes = EnvProcesses(agent_service(settings), code)

    def warm_up(self, key: str) -> None:
        self._processes.parent.ask("warm_up", self._base_url, key)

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
