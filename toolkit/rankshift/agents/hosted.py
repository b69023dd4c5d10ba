"""The user's `agent.function`. It lives only inside helper processes, one for each episode."""

import math
import numbers
import os
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from rankshift.agents import certificates
from rankshift.agents.variables import sdk_variables, without_proxy
from rankshift.agents.warm_up import call_with_each_sdk
from rankshift.config.agents import AgentConfig
from rankshift.data.rows import Row
from rankshift.environments.adapter import AgentWithTasks
from rankshift.errors import InputError, JobError, UnsupportedError
from rankshift.samples.task import Prompt
from rankshift.storage.code import Code
from rankshift.usercode import randomness
from rankshift.usercode.forks import Forking
from rankshift.usercode.functions import blamed_on, find, settle
from rankshift.usercode.helper import Service
from rankshift.usercode.orphans import Orphans

KEY = "agent.function"
_OURS = ("base_url", "api_key")


def agent_service(settings: AgentConfig) -> Service:
    assert settings.function
    return Service("rankshift.agents.hosted:HostedAgent", settings, settings.function)


def columns_of(row: Row, prompt: Prompt) -> Row:
    """Return a row as an agent gets it: its `prompt` is the one that `data` makes of it."""
    return row | {"prompt": prompt} if prompt else row


class HostedAgent(Forking):
    """The user's code is imported once. Each fork then calls the function once."""

    def __init__(self, settings: AgentConfig, code: Code) -> None:
        assert settings.function
        os.environ.update(without_proxy(os.environ))
        # With an episode's key, this library would send each chat to its makers' servers.
        os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
        self._path = settings.function
        self._arguments = settings.args
        self._function = find(self._path, code, KEY)
        self._task_keys = None
        if isinstance(self._function.call, AgentWithTasks):
            with blamed_on(f"the agent {self._path}", but_for=UnsupportedError):
                self._task_keys = self._function.call.load_tasks(**self._arguments)
        if "rankshift.sandbox" in sys.modules:
            # A sandbox's keeper must outlive the fork, and so cannot be among its orphans.
            sys.modules["rankshift.sandbox"].start_keepers()
        self._imported_generators = randomness.own_generators()
        self._orphans = Orphans()

    def task_keys(self) -> list[str] | None:
        return self._task_keys

    def check(self, columns: list[str]) -> None:
        """Refuse a function that cannot be called with these columns."""
        given = [*_OURS, *columns, *self._arguments]
        for name in self._function.required:
            if name not in given:
                raise InputError(f"{self._path} takes {name}, and can get {', '.join(given)}.")
        for name in self._arguments:
            if name in (*_OURS, *columns) or not self._function.accepted({name: None}):
                raise InputError(f"agent.args has {name}, which {self._path} cannot get from it.")

    def warm_up(self, base_url: str, api_key: str) -> None:
        call_with_each_sdk(base_url, api_key)
        certificates.read_ahead()

    def fork(self, pipe: Connection) -> int:
        pid = super().fork(pipe)
        self._orphans.spare(pid)
        return pid

    def reap(self, pid: int) -> None:
        super().reap(pid)
        self._orphans.end_those_of(pid)

    def run(
        self, columns: dict[str, Any], base_url: str, api_key: str, seed: int
    ) -> dict[str, float | None]:
        Orphans.adopt()
        randomness.mix_in(seed, self._imported_generators)
        # One that names its base URL may use these variables for another model, such as a judge.
        if "base_url" not in self._function.named:
            os.environ.update(sdk_variables(base_url, api_key))
        keywords = columns | self._arguments | {"base_url": base_url, "api_key": api_key}
        with blamed_on(f"the agent {self._path}"):
            (result,) = settle([self._function.call(**self._function.accepted(keywords))])
        if not isinstance(result, Mapping):
            result = {self._path.rpartition(":")[2]: result}
        return {str(name): self._score(value) for name, value in result.items()}

    def _score(self, value: Any) -> float | None:
        if hasattr(value, "tolist"):
            value = value.tolist()
        if value is None:
            return None
        if not isinstance(value, numbers.Real) or math.isinf(value):
            raise JobError(
                f"the agent {self._path} returned {value!r:.80}. It must return a finite number, "
                "a mapping of names to such numbers, or None."
            )
        return None if math.isnan(value) else float(value)
