"""The libraries that a run needs: whether they are there, and their versions for the manifest."""

import ast
import functools
import importlib.metadata
import importlib.util
import platform
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion

from rankshift import __version__
from rankshift.config import Config
from rankshift.errors import InputError
from rankshift.preflight.commit import own_commit
from rankshift.printing import log
from rankshift.storage.code import Code

_ALWAYS = ("torch", "transformers", "tokenizers", "numpy", "mpi4py", "h5py", "submitit")


def check(config: Config) -> None:
    """Refuse a run whose optional library is missing, and warn of an untried version."""
    extras = {key: engine.extra for key, engine in config.engines.items()}
    extras["tracking.report_to"] = "wandb" if "wandb" in config.tracking.report_to else None
    for key, name in extras.items():
        if name and not importlib.util.find_spec(name):
            raise InputError(
                f"{key} needs {name}, which is not installed. In rankshift's folder, run: "
                f"pip install '.[{name}]'"
            )
    for engine in config.engines.values():
        if engine.extra and not _is_within(_version(engine.extra), engine.versions):
            log.warning(
                f"{engine.extra} is at {_version(engine.extra)}, and rankshift is written for "
                f"{engine.extra}{engine.versions}."
            )


def versions(
    config: Config, code: Code | None = None, loaded: Iterable[str] = ()
) -> dict[str, str]:
    """Return the version of each library that the run uses.

    `code` is the user's own, and `loaded` names the modules that importing it has loaded.
    """
    rewards = [each for view in config.views.values() for each in view.named_rewards.values()]
    has_math = any(reward.function in ("math", "by_data_source") for reward in rewards)
    names = list(_ALWAYS)
    if config.lora.rank:
        names.append("peft")
    if has_math:
        names += ["math-verify", "sympy"]
    names += [engine.extra for engine in config.engines.values() if engine.extra]
    modules = {name.partition(".")[0] for name in (*loaded, *_imports_in(code or {}))}
    for module in sorted(modules - sys.stdlib_module_names):
        names += _distributions().get(module, [])
    ours = {
        "rankshift": __version__,
        "rankshift-commit": own_commit(),
        "python": platform.python_version(),
    }
    return ours | {name: _version(name) for name in names if name not in ours}


def _imports_in(code: Code) -> Iterator[str]:
    """Yield the modules that the code imports, even inside functions that have not run yet."""
    for source in code.values():
        for node in ast.walk(ast.parse(source.content)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module


@functools.cache
def _distributions() -> Mapping[str, list[str]]:
    """Find the installed packages that provide each top-level module."""
    found = importlib.metadata.packages_distributions()
    # What is left of a broken installation has no name.
    return {module: list(filter(None, names)) for module, names in found.items()}


def _is_within(version: str, versions: str) -> bool:
    try:
        return SpecifierSet(versions).contains(version, prereleases=True)
    except InvalidVersion:
        return False


def _version(name: str) -> str:
    # Some builds of vLLM go by another name.
    for distribution in (f"{name}-cpu", name):
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(distribution)
    return "unknown"
