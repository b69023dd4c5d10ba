"""Finds and calls the user's functions: rewards, tools, losses, advantages and policies."""

import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from rankshift.errors import GaveUpError, InputError, JobError, did_you_mean
from rankshift.storage.code import Code
from rankshift.usercode.frozen import Importer

_importing = threading.RLock()


class Function:
    """A function, and the keywords that it takes."""

    def __init__(self, call: Callable[..., Any], module: ModuleType | None = None) -> None:
        self.call = call
        self._module = module
        self.source: str | None = getattr(module, "__file__", None)
        parameters = inspect.signature(call).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.named = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return those of these keywords that the function takes."""
        return {k: v for k, v in arguments.items() if self.takes_any or k in self.named}

    @functools.cached_property
    def asked_for(self) -> list[str]:
        """Its parameters, and the names in quotes that it could look up in its `**kwargs`."""
        quoted = []
        searched = (self._module, self.call) if self.takes_any else ()
        for code in searched:
            with suppress(OSError, TypeError):
                quoted += re.findall(r"""["'](\w+)["']""", inspect.getsource(code))  # type: ignore[arg-type]
        return list(dict.fromkeys(self.named + quoted))


def find(name: str, code: Code, key: str) -> Function:
    """Import the function that a setting names.

    `name` is `file.py:function` or `module:function`, and `key` the setting that holds it.
    """
    source, _, attribute = name.rpartition(":")
    if not source:
        raise InputError(f"{key}: write {name} as file.py:function or module:function.")
    if source.endswith(".py") and not (source in code or os.path.isfile(source)):
        raise InputError(f"{key}: there is no file {source}.")
    try:
        module = _import(source, code)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: importing {source} raised {error!r}.") from None
    function = getattr(module, attribute, None)
    if not callable(function):
        raise InputError(f"{key}: {source} {_why_not_found(module, attribute)}")
    return Function(function, module)


def _why_not_found(module: ModuleType, name: str) -> str:
    if name in vars(module):
        kind = type(vars(module)[name]).__name__
        return f"has {name} as a {kind}. Name one function or class."
    with suppress(OSError, TypeError):
        inner = rf"^[ \t]+(class|def|async def) {re.escape(name)}\b"
        if re.search(inner, inspect.getsource(module), re.MULTILINE):
            return f"defines {name} inside another block. Move it to the top level of the file."
    others = [other for other, value in vars(module).items() if callable(value)]
    return f"has no function {name}.{did_you_mean(name, others)}"


def _import(source: str, code: Code) -> ModuleType:
    with _importing:
        importer = Importer(code)
        sys.meta_path.insert(0, importer)
        try:
            is_file = source.endswith(".py")
            return _import_file(source, importer) if is_file else importlib.import_module(source)
        finally:
            sys.meta_path.remove(importer)


def _import_file(source: str, importer: Importer) -> ModuleType:
    path = Path(source)
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == source:
            return module
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_{len(sys.modules)}"
    text = importer.code[source].content if source in importer.code else path.read_bytes()
    if re.search(rb"^\s*from \.", text, re.MULTILINE):
        name = f"{_package_for(path.parent)}.{path.stem}"
    spec = importer.spec(name, source)
    assert spec and spec.loader
    # As when Python runs the file, it can import the files beside it.
    sys.path.append(str(path.parent))
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _package_for(folder: Path) -> str:
    """Make a folder a package, as a file with relative imports needs, and return its name."""
    name = "_own_" + re.sub(r"\W", "_", folder.name)
    while True:
        package = vars(sys.modules.setdefault(name, ModuleType(name)))
        if package.setdefault("__path__", [str(folder)]) == [str(folder)]:
            return name
        name += "_"


@functools.cache
def _loop() -> Any:
    import asyncio  # it would double a helper's start-up time

    # One for the process's life, because a client keeps the loop that it first ran on.
    return asyncio.new_event_loop()


def settle(results: list[Any]) -> list[Any]:
    """Return these results with a value for each awaitable. It waits for all of those at once."""
    waiting = [at for at, result in enumerate(results) if inspect.isawaitable(result)]
    if not waiting:
        return results

    async def together() -> list[Any]:
        from asyncio import gather

        return await gather(*(results[at] for at in waiting))

    settled = dict(zip(waiting, _loop().run_until_complete(together()), strict=True))
    return [settled.get(at, result) for at, result in enumerate(results)]


def run_tasks_until_readable(descriptor: int) -> None:
    """Let what async functions have left running go on between calls, such as a client's pings."""
    if not _loop.cache_info().currsize:
        return
    import asyncio

    loop = _loop()
    readable = asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        loop.run_until_complete(readable.wait())
    finally:
        loop.remove_reader(descriptor)


@contextmanager
def blamed_on(what: str, but_for: type[Exception] = GaveUpError) -> Iterator[None]:
    """Turn any failure into a JobError, with the traceback from the user's first frame on."""
    try:
        yield
    except (GaveUpError, but_for):
        raise
    except (Exception, SystemExit) as error:
        ours = str(Path(__file__).parents[1])
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename.startswith(ours):
            frames = frames.tb_next
        lines = traceback.format_exception(type(error), error, frames)
        raise JobError(f"{what} failed:\n{''.join(lines).rstrip()}") from None
