"""Calls reward functions in TRL's form or in verl's. That happens only inside helper processes."""

import inspect
import math
import numbers
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from types import SimpleNamespace
from typing import Any

from rankshift.errors import InputError, JobError, did_you_mean
from rankshift.scoring import builtin
from rankshift.scoring.builtin import BUILT_IN
from rankshift.scoring.keywords import ON_REQUEST, Arguments, Keywords
from rankshift.storage.code import Code
from rankshift.usercode.functions import Function, blamed_on, find, settle

Scores = list[float | None]
Logged = defaultdict[str, list[float]]

_TRL_OBJECTS = ("trainer_state", "log_metric", "log_extra")


class Reward:
    """One entry of `rewards` that is a function."""

    def __init__(self, name: str, entry: dict[str, Any], code: Code) -> None:
        """`entry` has the fields of a RewardConfig."""
        self.name = name
        self.path = entry["function"]
        self._args = entry["args"]
        self._wants_messages = entry["messages"]
        self.function = _find(self.path, code)
        self.keywords = Keywords(
            self.path, self.function, entry["columns"], {*self._args, *_TRL_OBJECTS}
        )
        for key in [*self._args, *entry["columns"]]:
            if not self.function.takes_any and key not in self.function.named:
                hint = did_you_mean(key, self.function.named)
                raise InputError(f"rewards: {self.path} takes no argument {key}.{hint}")
        if self.path in BUILT_IN:
            builtin.prepare(self.path, self._args)

    def start(self, given: Arguments, state: dict[str, Any], logged: Logged) -> list[Any]:
        """Make the calls and return their results. An async function's are yet to be awaited."""
        objects = {
            "trainer_state": SimpleNamespace(**state),
            "log_metric": lambda name, value: logged[str(name)].append(float(value)),
            "log_extra": lambda column, values: None,
        }
        asked = {key: value for key, value in objects.items() if key in self.function.asked_for}
        if self._wants_messages:
            chats = given[ON_REQUEST + "as messages"]
            prompts = [prompt for prompt, _ in chats]
            completions = [completion for _, completion in chats]
            given = given | {"prompts": prompts, "completions": completions}
        calls = self.keywords.calls(given)
        with self._blamed():
            results = [self.function.call(**(asked | call | self._args)) for call in calls]
        return [self._await(each) if inspect.isawaitable(each) else each for each in results]

    def finish(self, results: list[Any], count: int, logged: Logged) -> Scores:
        """Turn the calls' results into a score for each of `count` samples."""
        scores = results if self.keywords.is_per_sample else _plain(results[0])
        if not isinstance(scores, list | tuple) or len(scores) != count:
            raise JobError(
                f"the reward {self.path} must return a list of {count} scores, one for each "
                f"completion. It returned {scores!r:.200}."
            )
        return [self._checked(_plain(score), logged) for score in scores]

    def _checked(self, score: Any, logged: Logged) -> float | None:
        """Return a score as a float or None. The other numbers of a dict go to `logged`."""
        if isinstance(score, dict) and "score" in score:
            for key, value in score.items():
                if key == "score":
                    continue
                number = _plain(value)
                if isinstance(number, numbers.Real):
                    logged[f"rewards/{self.name}/{key}"].append(float(number))
            score = _plain(score["score"])
        if score is None or (isinstance(score, numbers.Real) and math.isnan(score)):
            return None
        if isinstance(score, numbers.Real) and math.isfinite(score):
            return float(score)
        raise JobError(
            f"the reward {self.path} returned {score!r:.80}. A score is a finite number or None."
        )

    async def _await(self, result: Any) -> Any:
        with self._blamed():
            return await result

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        """Blame a failure on this reward, with a hint if it seems to have wanted messages."""
        try:
            with blamed_on(f"the reward {self.path}"):
                yield
        except JobError as error:
            if not re.search(
                "string indices must be|'str' object has no attribute 'get'", str(error)
            ):
                raise
            remedy = f"{{function: {self.path}, messages: true}}"
            raise JobError(
                f"{error}\nIt was given text. For messages, write it as {remedy}."
            ) from None


class Rewards:
    """All of a run's reward functions, as a helper process serves them."""

    def __init__(self, entries: dict[str, dict[str, Any]], code: Code) -> None:
        self._rewards = [Reward(name, entry, code) for name, entry in entries.items()]
        self._code = code

    def asks_for(self, keyword: str) -> bool:
        return any(keyword in reward.function.asked_for for reward in self._rewards)

    def sources(self) -> dict[str, str | None]:
        return {reward.path: reward.function.source for reward in self._rewards}

    def check(self, given: Arguments) -> None:
        """Refuse a reward whose keywords cannot be filled from these arguments."""
        for reward in self._rewards:
            reward.keywords.calls(given)

    def score(
        self, given: Arguments, state: dict[str, Any]
    ) -> tuple[list[Scores], dict[str, list[float]]]:
        """Return each reward's scores, and the other numbers that they logged or returned."""
        count = len(given["completions"])
        key = ON_REQUEST + "environments"
        snapshots = given.get(key, ())
        if any(snapshots):
            given[key] = [snapshot.restore(self._code) for snapshot in snapshots]
        pairs = [(reward, Logged(list)) for reward in self._rewards]
        started = [reward.start(given, state, log) for reward, log in pairs]
        results = iter(settle(list(chain.from_iterable(started))))
        scores = []
        for (reward, log), calls in zip(pairs, started, strict=True):
            scores.append(reward.finish(list(islice(results, len(calls))), count, log))
        logged: dict[str, list[float]] = {}
        for _, log in pairs:
            logged.update(log)
        return scores, logged


def _plain(value: Any) -> Any:
    """Turn a value of NumPy's or torch's into Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def _find(path: str, code: Code) -> Function:
    if path in BUILT_IN:
        return Function(BUILT_IN[path])
    if ":" not in path:
        raise InputError(
            f"rewards: {path} is not built in ({', '.join(BUILT_IN)})."
            f"{did_you_mean(path, BUILT_IN)} Name your own as file.py:function or module:function."
        )
    return find(path, code, "rewards")
