"""The libraries that a run needs: whether they are there, and their versions for the manifest."""

import importlib.metadata
import importlib.util
import platform
from contextlib import suppress

from rankshift import __version__
from rankshift.config import Config
from rankshift.errors import InputError
from rankshift.printing import log

_ALWAYS = ("torch", "transformers", "tokenizers", "numpy", "mpi4py", "h5py", "submitit")


def check(config: Config) -> None:
    extras = {key: engine.extra for key, engine in config.engines.items()}
    extras["tracking.report_to"] = "wandb" if "wandb" in config.tracking.report_to else None
    for key, name in extras.items():
        if name and not importlib.util.find_spec(name):
            raise InputError(
                f"{key} needs {name}, which is not installed. In rankshift's folder, run: "
                f"pip install '.[{name}]'"
            )
    for name, tested in ((e.extra, e.tested_version) for e in config.engines.values() if e.extra):
        if _version(name).split("+")[0] != tested:
            log.warning(f"{name} is at {_version(name)}, and rankshift is tested with {tested}.")


def versions(config: Config) -> dict[str, str]:
    has_math = any(
        reward.function in ("math", "by_data_source") for reward in config.named_rewards.values()
    )
    names = [*_ALWAYS, *["peft"] * bool(config.lora.rank), *["math-verify", "sympy"] * has_math]
    names += [engine.extra for engine in config.engines.values() if engine.extra]
    ours = {"rankshift": __version__, "python": platform.python_version()}
    return ours | {name: _version(name) for name in names}


def _version(name: str) -> str:
    # Some builds of vLLM go by another name.
    for distribution in (f"{name}-cpu", name):
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(distribution)
    return "unknown"
