"""Loads and calls reward functions. This code runs only inside helper processes."""

import importlib
import importlib.util
import inspect
import math
import numbers
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rankshift.errors import InputError, JobError, did_you_mean
from rankshift.rollout.builtin_rewards import BUILT_IN
from rankshift.rollout.frozen import Importer


class Reward:
    """A function named as `builtin`, `file.py:function` or `module:function`."""

    def __init__(self, name: str, importer: Importer) -> None:
        self.name = name
        self._function, module = _find(name, importer)
        self.source = getattr(module, "__file__", None)
        parameters = inspect.signature(self._function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.required = [p.name for p in named if p.default is p.empty]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._accepted = None if takes_any else {p.name for p in named}

    def __call__(self, arguments: dict[str, list[Any]]) -> list[float | None]:
        count = len(arguments["completions"])
        if self._accepted is not None:
            arguments = {key: value for key, value in arguments.items() if key in self._accepted}
        try:
            scores = self._function(**arguments)
        except (Exception, SystemExit) as error:
            raise JobError(f"the reward {self.name} failed:\n{_own_traceback(error)}") from None
        scores = _plain(scores)
        if not isinstance(scores, list | tuple) or len(scores) != count:
            raise JobError(
                f"the reward {self.name} must return a list of {count} scores, one for each "
                f"completion. It returned {scores!r:.200}."
            )
        return [self._checked(_plain(score)) for score in scores]

    def _checked(self, score: Any) -> float | None:
        if score is None or (isinstance(score, numbers.Real) and math.isnan(score)):
            return None
        if isinstance(score, numbers.Real) and math.isfinite(score):
            return float(score)
        raise JobError(
            f"the reward {self.name} returned {score!r:.80}. A score is a finite number or None."
        )


def _plain(value: Any) -> Any:
    """NumPy's and torch's values as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _own_traceback(error: BaseException) -> str:
    """The traceback without our frame at its top."""
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _find(name: str, importer: Importer) -> tuple[Callable[..., Any], ModuleType | None]:
    if name in BUILT_IN:
        return BUILT_IN[name], None
    source, _, attribute = name.rpartition(":")
    if not source:
        raise InputError(
            f"rewards: {name} is not built in ({', '.join(BUILT_IN)})."
            f"{did_you_mean(name, BUILT_IN)} Name your own as file.py:function or module:function."
        )
    if source.endswith(".py") and not (source in importer.code or os.path.isfile(source)):
        raise InputError(f"rewards: there is no file {source}.")
    try:
        module = (
            _import_file(source, importer)
            if source.endswith(".py")
            else importlib.import_module(source)
        )
    except (Exception, SystemExit) as error:
        raise InputError(f"rewards: importing {source} raised {error!r}.") from None
    function = getattr(module, attribute, None)
    if not callable(function):
        others = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(
            f"rewards: {source} has no function {attribute}.{did_you_mean(attribute, others)}"
        )
    if inspect.iscoroutinefunction(function):
        raise InputError(f"rewards: {name} is async. Wrap it in a plain function.")
    return function, module


def _import_file(source: str, importer: Importer) -> ModuleType:
    path = Path(source)
    for module in list(sys.modules.values()):
        if getattr(module, "__file__", None) == source:
            return module
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_{len(sys.modules)}"
    spec = importer.spec(name, source)
    assert spec and spec.loader
    # As when Python runs the file, it can import the files beside it.
    sys.path.append(str(path.parent))
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
