"""Calls reward functions in TRL's form or in verl's. That happens only inside helper processes."""

import inspect
import math
import numbers
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

from rankshift.data.rows import find_column
from rankshift.errors import InputError, JobError, did_you_mean
from rankshift.rollout import builtin_rewards
from rankshift.rollout.builtin_rewards import BUILT_IN, GaveUpError
from rankshift.rollout.frozen import Importer
from rankshift.rollout.user_code import Function, find, own_traceback, settle

Arguments = dict[str, list[Any]]
"""By keyword, an entry for each sample."""
Scores = list[float | None]

KEYWORDS = ("prompts", "completions", "completion_ids")
# What a function gets only if it asks for it, so that its `**kwargs` hold nothing but columns.
ON_REQUEST = "on request: "
_TRL_OBJECTS = ("trainer_state", "log_metric", "log_extra")
# verl's keywords, as its batch manager spells them.
_VERL_PLURALS = {
    "solution_strs": "solution_str",
    "data_sources": "data_source",
    "ground_truths": "ground_truth",
    "extra_infos": "extra_info",
}
# Where the expected answer is, in TRL's layouts and in verl's.
_ANSWERS = ("ground_truth", "reward_model.ground_truth", "answer", "solution")


class Reward:
    def __init__(self, name: str, entry: dict[str, Any], importer: Importer) -> None:
        """`entry` has the fields of a RewardConfig."""
        self.name, self.path = name, entry["function"]
        self._args, self._columns = entry["args"], entry["columns"]
        self.function = function = _find(self.path, importer)
        # One that takes all in `**kwargs` shows its form by the names that it looks up there.
        forms = {*KEYWORDS, "solution_str", "solution_strs"}
        names = function.named if forms & set(function.named) else function.asked_for
        is_trl = any(keyword in names for keyword in KEYWORDS)
        self._is_single = "solution_str" in names and not is_trl
        for key in () if function.takes_any else self._args:
            if key not in function.named:
                hint = did_you_mean(key, function.named)
                raise InputError(f"rewards: {self.path} takes no argument {key}.{hint}")
        if self.path in BUILT_IN:
            builtin_rewards.prepare(self.path, self._args)

    def keywords(self, given: Arguments) -> Arguments:
        """What it is called with, beside its `args` and TRL's objects."""
        function, found = self.function, {}
        if self._is_single:
            wanted = [*_VERL_PLURALS.values(), *function.required]
        else:
            wanted = function.asked_for
            found = {k: v for k, v in given.items() if not k.startswith(ON_REQUEST)}
        for key in [*self._columns, *wanted]:
            if key in self._columns or key not in found:
                found[key] = self._look_up(key, given)  # type: ignore[assignment]
        for key in [*self._columns, *function.required]:
            if found[key] is None and key not in (*self._args, *_TRL_OBJECTS):
                known = [name for name in given if not name.startswith(ON_REQUEST)]
                raise InputError(
                    f'rewards: {self.path} needs a column "{self._columns.get(key, key)}", or '
                    f"that key in its args. It can be given: {', '.join(known)}."
                )
        return function.accepted(
            {k: v for k, v in found.items() if v is not None and k not in self._args}
        )

    def _look_up(self, key: str, given: Arguments) -> list[Any] | None:
        if key in self._columns:
            return _column(self._columns[key], given)
        singular, count = _VERL_PLURALS.get(key, key), len(given["completions"])
        if found := _column(key, given) or _column(singular, given):
            return found
        if not self._is_single and key not in self.function.required and key == singular:
            return None
        if singular in _ANSWERS:
            return next(filter(None, (_column(name, given) for name in _ANSWERS)), None)
        if singular == "extra_info":
            return [{} for _ in range(count)]
        return [None] * count if singular == "data_source" else None

    def start(self, given: Arguments, state: dict[str, Any], logged: Any) -> list[Any]:
        """The results of its calls, of which those of an async function are yet to be awaited."""
        keywords, function = self.keywords(given), self.function
        objects = {
            "trainer_state": SimpleNamespace(**state),
            "log_metric": lambda name, value: logged[str(name)].append(float(value)),
            "log_extra": lambda column, values: None,
        }
        fixed = {k: v for k, v in objects.items() if k in function.asked_for} | self._args
        calls = [keywords]
        if self._is_single:
            count = len(given["completions"])
            calls = [
                deepcopy({key: values[n] for key, values in keywords.items()}) for n in range(count)
            ]
        with self._failure_named():
            results = [function.call(**(fixed | call)) for call in calls]
        return [
            self._await(result) if inspect.isawaitable(result) else result for result in results
        ]

    def finish(self, results: list[Any], count: int, logged: Any) -> Scores:
        scores = results if self._is_single else _plain(results[0])
        if not isinstance(scores, list | tuple) or len(scores) != count:
            raise JobError(
                f"the reward {self.path} must return a list of {count} scores, one for each "
                f"completion. It returned {scores!r:.200}."
            )
        return [self._checked(_plain(score), logged) for score in scores]

    def _checked(self, score: Any, logged: Any) -> float | None:
        if isinstance(score, dict) and "score" in score:
            for key, value in score.items():
                if key != "score" and isinstance(value := _plain(value), numbers.Real):
                    logged[f"rewards/{self.name}/{key}"].append(float(value))
            score = _plain(score["score"])
        if score is None or (isinstance(score, numbers.Real) and math.isnan(score)):
            return None
        if isinstance(score, numbers.Real) and math.isfinite(score):
            return float(score)
        raise JobError(
            f"the reward {self.path} returned {score!r:.80}. A score is a finite number or None."
        )

    async def _await(self, result: Any) -> Any:
        with self._failure_named():
            return await result

    @contextmanager
    def _failure_named(self) -> Iterator[None]:
        try:
            yield
        except GaveUpError as error:
            raise TimeoutError(f"{self.path} {error}") from None
        except (Exception, SystemExit) as error:
            raise JobError(f"the reward {self.path} failed:\n{own_traceback(error)}") from None


class Rewards:
    """What a helper serves."""

    def __init__(self, entries: dict[str, dict[str, Any]], importer: Importer) -> None:
        self._rewards = [Reward(name, entry, importer) for name, entry in entries.items()]

    def sources(self) -> dict[str, str | None]:
        return {reward.path: reward.function.source for reward in self._rewards}

    def check(self, given: Arguments) -> None:
        for reward in self._rewards:
            reward.keywords(given)

    def score(
        self, given: Arguments, state: dict[str, Any]
    ) -> tuple[list[Scores], dict[str, list[float]]]:
        """Each reward's scores, and the other numbers that they logged or returned."""
        count, logs = len(given["completions"]), [defaultdict(list) for _ in self._rewards]  # type: ignore[var-annotated]
        pairs = list(zip(self._rewards, logs, strict=True))
        started = [reward.start(given, state, log) for reward, log in pairs]
        results = iter(settle([result for calls in started for result in calls]))
        scores = [
            reward.finish([next(results) for _ in calls], count, log)
            for (reward, log), calls in zip(pairs, started, strict=True)
        ]
        return scores, {name: values for log in logs for name, values in log.items()}


def _column(path: str, given: Arguments) -> list[Any] | None:
    """A column in any letter case, or a field of one, as in `reward_model.ground_truth`."""
    if name := find_column(path, given) or find_column(ON_REQUEST + path, given):
        return given[name]
    outer, _, field = path.rpartition(".")
    cells = _column(outer, given) if outer else None
    if cells and all(cell is None or (isinstance(cell, dict) and field in cell) for cell in cells):
        return [cell and cell[field] for cell in cells]
    return None


def _plain(value: Any) -> Any:
    """NumPy's and torch's values as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _find(path: str, importer: Importer) -> Function:
    if path in BUILT_IN:
        return Function(BUILT_IN[path])
    if ":" not in path:
        raise InputError(
            f"rewards: {path} is not built in ({', '.join(BUILT_IN)})."
            f"{did_you_mean(path, BUILT_IN)} Name your own as file.py:function or module:function."
        )
    return find(path, importer, "rewards")
