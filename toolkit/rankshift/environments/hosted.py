"""One of the user's environments, under TRL's protocol. It lives only inside helper processes."""

import inspect
import math
import numbers
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from rankshift.config import Config
from rankshift.data.rows import Row
from rankshift.environments.adapter import Adapter, SessionLostError, TurnReport
from rankshift.errors import InputError, JobError, UnsupportedError
from rankshift.printing import log
from rankshift.samples.task import Prompt
from rankshift.storage.code import Code
from rankshift.tools.functions import Result, failure, schema_of
from rankshift.tools.observations import is_messages, readable_text, text_of_result
from rankshift.usercode import randomness
from rankshift.usercode.forks import Forking
from rankshift.usercode.functions import blamed_on, find, settle
from rankshift.usercode.helper import Service
from rankshift.usercode.reset_source import ResetSource
from rankshift.usercode.snapshot import Snapshot

KEY = "tools.environment"
# OpenEnv's client has no type for this error. It may come through any class that holds a client.
_SERVER_IS_FULL = "(code: CAPACITY_REACHED)"


def environment_service(config: Config) -> Service:
    settings = config.tools.model_dump()
    return Service("rankshift.environments.hosted:Environment", settings, settings["environment"])


class NoRoom(NamedTuple):
    """The answer to a call for which the server had no session. The call can be repeated."""

    cause: str


class Description(NamedTuple):
    schemas: list[dict[str, Any]]
    has_reward: bool
    task_keys: list[str] | None
    is_adapter: bool
    resets_can_differ: bool
    """Whether a reset may depend on the same object's earlier ones."""


class Beginning(NamedTuple):
    """How an episode of a trial has begun."""

    observation: Prompt
    attributes: list[bytes | None]


class Environment(Forking):
    """The user's code is imported once. Each fork then builds one object, for one episode."""

    def __init__(self, settings: dict[str, Any], code: Code) -> None:
        self._path = settings["environment"]
        self._longest = settings["max_observation_chars"]
        self._arguments = settings["environment_args"]
        self._factory: Any = find(self._path, code, KEY).call
        self._own: Any = None
        self._turns_answered = 0
        self._task_keys = None
        if isinstance(self._factory, type) and issubclass(self._factory, Adapter):
            self._task_keys = self._guarded(self._factory._load_tasks, **self._arguments)
        self._imported_generators = randomness.own_generators()

    def describe(self, with_servers: bool) -> Description:
        """`with_servers` says whether an adapter may ask its server for tools."""
        own = self._own = self._guarded(self._factory, **self._arguments)
        if not callable(getattr(own, "reset", None)):
            raise InputError(f"{self._path} has no method reset.")
        schemas = [schema_of(name, getattr(own, name), KEY) for name in self._tools()]
        is_adapter = isinstance(own, Adapter)
        if is_adapter and with_servers:
            schemas += self._guarded(own._list_tools)
        can_differ = own._resets_can_differ() if is_adapter else ResetSource(type(own)).advanced
        has_reward = hasattr(own, "get_reward")
        return Description(schemas, has_reward, self._task_keys, is_adapter, bool(can_differ))

    def check_columns(self, columns: list[str]) -> None:
        """Refuse rows that `reset` cannot be called with. Call it after `describe`."""
        try:
            inspect.signature(self._own.reset).bind(**dict.fromkeys(columns))
        except TypeError as error:
            raise InputError(
                f"reset cannot take a row's columns ({', '.join(columns) or 'none'}): {error}."
            ) from None

    def try_out(self, row: Row, seed: int, resets: int) -> list[Beginning] | NoRoom:
        """Reset one object so many times, with the same row and the same global seed."""
        beginnings = []
        for _ in range(resets):
            randomness.seed_global_generators(seed)
            observation = self.reset(row, seed)
            if isinstance(observation, NoRoom):
                return observation
            beginnings.append(Beginning(observation, self._attributes_from_reset()))
        if isinstance(self._own, Adapter):
            self._guarded(self._own._end_trial)
        return beginnings

    def reset(self, row: Row, seed: int) -> Prompt | NoRoom:
        try:
            if self._own is None:
                self._build(seed)
            observation = self._guarded(self._own.reset, **row)
        except JobError as error:
            if _SERVER_IS_FULL not in str(error):
                raise
            return NoRoom(str(error).splitlines()[-1])
        if is_messages(observation):
            return [each | {"content": self._text(each.get("content"))} for each in observation]
        return self._text(observation)

    def call(self, name: str, arguments: dict[str, Any]) -> Result | NoRoom:
        value, error = self._guarded(self._attempt, name, arguments)
        if error is None:
            return Result(self._text(self._guarded(text_of_result, value)), has_failed=False)
        if _SERVER_IS_FULL in error:
            return NoRoom(error)
        return Result(self._text(failure(error).text), has_failed=True)

    def reply(self, turn: TurnReport) -> str | None:
        """Return the user's next message. None ends the episode."""
        self._note(turn)
        if not callable(self._own):
            return None
        answer = self._guarded(self._own, turn.content)
        return None if answer is None else self._text(answer)

    def finish(
        self, last_turn: TurnReport, with_snapshot: bool
    ) -> tuple[float | None, Snapshot | None]:
        self._note(last_turn)
        score = self._score()
        return score, Snapshot.of(self._own, self._path) if with_snapshot else None

    def close(self) -> None:
        name = self._closer()
        try:
            if name:
                self._guarded(getattr(self._own, name))
        except JobError as error:
            log.warning("%s", error)
        self._own = None

    def _build(self, seed: int) -> None:
        """Build the object, and tie all that it can draw a task from to the sample's seed.

        TRL resets one object again and again, so a class for it may seed a generator just once.
        """
        before = randomness.global_states()
        self._own = self._guarded(self._factory, **self._arguments)
        randomness.mix_in(seed, self._imported_generators + randomness.own_generators())
        if randomness.global_states() != before:
            randomness.mix_into_global_generators(seed)

    def _attributes_from_reset(self) -> list[bytes | None]:
        if isinstance(self._own, Adapter):
            return []
        attributes = Snapshot.of(self._own, self._path).attributes
        return [attributes.get(name) for name in ResetSource(type(self._own)).fresh_attributes]

    def _attempt(self, name: str, arguments: dict[str, Any]) -> tuple[Any, str | None]:
        """Run a tool. Returns its value, or else its error."""
        try:
            if name in self._tools():
                value = getattr(self._own, name)(**arguments)
            elif isinstance(self._own, Adapter):
                value = self._own._call_tool(name, arguments)
            else:
                return None, f"Tool {name} not found."
            return settle([value])[0], None
        except (UnsupportedError, SessionLostError):
            raise
        except Exception as error:
            return None, str(error)

    def _note(self, turn: TurnReport) -> None:
        if isinstance(self._own, Adapter) and turn.number > self._turns_answered:
            self._own._note_turn(turn)
        self._turns_answered = turn.number

    def _score(self) -> float | None:
        if not hasattr(self._own, "get_reward"):
            return None
        score = self._guarded(self._own.get_reward)
        if hasattr(score, "tolist"):
            score = score.tolist()
        if score is None:
            return None
        if not isinstance(score, numbers.Real) or math.isinf(score):
            raise JobError(f"get_reward returned {score!r:.80}, which is no finite number or None.")
        return None if math.isnan(score) else float(score)

    def _closer(self) -> str | None:
        for name in ("_close", "close"):
            with suppress(AttributeError, TypeError):
                inspect.signature(getattr(self._own, name)).bind()
                return name
        return None

    def _tools(self) -> list[str]:
        names = (name for name, _ in inspect.getmembers(type(self._own), inspect.isfunction))
        others = ("reset", "get_reward", self._closer())
        return [name for name in names if not name.startswith("_") and name not in others]

    def _guarded(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        with blamed_on(f"the environment {self._path}", but_for=UnsupportedError):
            return settle([function(*arguments, **keywords)])[0]

    def _text(self, value: Any) -> str:
        return "" if value is None else readable_text(value, self._longest)
