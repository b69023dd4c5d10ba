"""Checks the user's rewards, tools and loss, each in a helper process, and freezes their code."""

import hashlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from rankshift.config import Config
from rankshift.data.dataset import Dataset
from rankshift.errors import InputError, JobError
from rankshift.rollout.frozen import Code
from rankshift.rollout.helper import Helper, Service
from rankshift.rollout.scoring import reward_arguments, reward_service
from rankshift.rollout.tools import tool_service
from rankshift.storage import files
from rankshift.storage.trajectories import Sample
from rankshift.train.algorithm import Algorithm


@contextmanager
def _as_bad_input(key: str) -> Iterator[None]:
    try:
        yield
    except (JobError, TimeoutError) as error:
        first, *traceback = str(error).splitlines()
        raise InputError(f"{key}: {' '.join([first, *traceback[-1:]])}") from None


class OwnCode:
    def __init__(self, config: Config, frozen: Code) -> None:
        """`frozen` stands in for the files that it was read from."""
        self._config, self._frozen = config, frozen
        self.tool_schemas: list[dict[str, Any]] = []
        with _as_bad_input("rewards"):
            self._rewards = Helper(reward_service(config), frozen)
        self.code = self._rewards.code

    def check_tools_and_loss(self) -> None:
        if functions := self._config.tools.functions:
            self.tool_schemas = self._ask(tool_service(functions), "schemas", "tools.functions")
        if (algorithm := Algorithm.of(self._config)).is_users:
            loss = Service("rankshift.train.objective:Objective", algorithm, algorithm.loss)
            self._ask(loss, "try_out", "train.loss")

    def check_columns(self, data: Dataset) -> None:
        arguments = reward_arguments(
            data.example, self._config.data.prompt_column, [Sample([], [])]
        )
        with _as_bad_input("rewards"):
            self._rewards.ask("check", arguments)

    def hashes(self) -> dict[str, dict[str, str | None]]:
        """Of each reward's file, and of all the user's modules."""
        own = {
            path: hashlib.sha256(source.content).hexdigest() for path, source in self.code.items()
        }
        rewards = {
            name: path and (own.get(path) or files.sha256(Path(path)))
            for name, path in self._rewards.ask("sources").items()
        }
        return {"rewards": rewards, "code": {self.code[path].module: own[path] for path in own}}

    def close(self) -> None:
        self._rewards.close()

    def _ask(self, service: Service, method: str, key: str) -> Any:
        with _as_bad_input(key), closing(Helper(service, self._frozen | self.code)) as helper:
            self.code = self.code | helper.code
            return helper.ask(method)
