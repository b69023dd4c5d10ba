"""One of the user's environments, under TRL's protocol. It lives only inside helper processes."""

import inspect
import math
import numbers
from contextlib import suppress
from functools import partial
from typing import Any

from rankshift.config import Config
from rankshift.errors import InputError, JobError
from rankshift.printing import log
from rankshift.rollout.tools import Result, failure, schema_of, valid_text
from rankshift.storage.code import Code
from rankshift.usercode.forks import Forking
from rankshift.usercode.functions import blamed_on, find, settle
from rankshift.usercode.helper import Service
from rankshift.usercode.snapshot import Snapshot

_KEY = "tools.environment"


def environment_service(config: Config) -> Service:
    settings = config.tools.model_dump()
    return Service("rankshift.rollout.environment:Environment", settings, settings["environment"])


class Environment(Forking):
    def __init__(self, settings: dict[str, Any], code: Code) -> None:
        self._path, self._longest = settings["environment"], settings["max_observation_chars"]
        factory, args = find(self._path, code, _KEY).call, settings["environment_args"]
        self._make = partial(factory, **args)
        self._own: Any = None
        if prepare := getattr(factory, "_prepare", None):
            self._guarded(prepare, **args)

    def describe(self) -> tuple[list[dict[str, Any]], bool]:
        """Its tools' schemas, and whether it scores its episodes."""
        self._own = self._guarded(self._make)
        if not callable(getattr(self._own, "reset", None)):
            raise InputError(f"{_KEY}: {self._path} has no method reset.")
        schemas = [schema_of(name, getattr(self._own, name), _KEY) for name in self._tools()]
        has_reward = hasattr(self._own, "get_reward")
        self.close()
        return schemas, has_reward

    def reset(self, row: dict[str, Any]) -> str:
        self._own = self._guarded(self._make)
        return self._text(self._guarded(partial(self._own.reset, **row))) or ""

    def call(self, name: str, arguments: dict[str, Any]) -> Result:
        if name not in self._tools():
            return failure(f"Tool {name} not found.")

        def attempt() -> Result:
            try:
                return Result(str(*settle([getattr(self._own, name)(**arguments)])), False)
            except Exception as error:
                return failure(str(error))

        text, has_failed = self._guarded(attempt)
        return Result(self._text(text) or "", has_failed)

    def reply(self, text: str) -> str | None:
        """None ends the episode."""
        return self._text(self._guarded(self._own, text)) if callable(self._own) else None

    def finish(self, with_snapshot: bool) -> tuple[float | None, Snapshot | None]:
        score = self._guarded(getattr(self._own, "get_reward", lambda: None))
        score = score.tolist() if hasattr(score, "tolist") else score
        if score is not None and (not isinstance(score, numbers.Real) or math.isinf(score)):
            raise JobError(f"get_reward returned {score!r:.80}, which is no finite number or None.")
        snapshot = Snapshot.of(self._own, self._path) if with_snapshot else None
        return None if score is None or math.isnan(score) else float(score), snapshot

    def close(self) -> None:
        try:
            if name := self._closer():
                self._guarded(getattr(self._own, name))
        except JobError as error:
            log.warning("%s", error)
        self._own = None

    def _closer(self) -> str | None:
        for name in ("_close", "close"):
            with suppress(AttributeError, TypeError):
                inspect.signature(getattr(self._own, name)).bind()
                return name
        return None

    def _tools(self) -> list[str]:
        names = (name for name, _ in inspect.getmembers(type(self._own), inspect.isfunction))
        others = "reset", "get_reward", self._closer()
        return [name for name in names if not name.startswith("_") and name not in others]

    def _guarded(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        with blamed_on(f"the environment {self._path}"):
            return settle([function(*arguments, **keywords)])[0]

    def _text(self, value: Any) -> str | None:
        if value is None:
            return None
        text = str(value)
        return valid_text(text[: self._longest]) + " [cut]" * (len(text) > self._longest)
