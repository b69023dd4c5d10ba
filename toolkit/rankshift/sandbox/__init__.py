"""Runs a program that nobody has read, without root. `run` and `Result` are public."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

from rankshift.config.sandbox import SandboxConfig
from rankshift.sandbox.running import Result, Running, SandboxError
from rankshift.sandbox.runtimes import Endpoint
from rankshift.sandbox.starting import Files, Sandbox

__all__ = ["Endpoint", "Result", "Running", "Sandbox", "SandboxError", "run"]

# A variable reaches the user's code in whichever process it runs.
_SETTINGS = "RANKSHIFT_SANDBOX"


def run(
    argv: Sequence[str],
    *,
    files: Files | None = None,
    stdin: str | bytes = "",
    timeout_seconds: float = 10.0,
) -> Result:
    """Run a program to its end, in a new folder that holds `files`, a content for each name.

    Inside a job it has that job's `sandbox` settings, and elsewhere the defaults.
    """
    return current().run(argv, files=files, stdin=stdin, timeout_seconds=timeout_seconds)


def current() -> Sandbox:
    """Return the sandbox of the job that this process belongs to."""
    return _sandbox_of(os.environ.get(_SETTINGS, "{}"))


def start_keepers() -> None:
    """Choose the runtime now, so that this process's forks share it and its keepers' parent."""
    with suppress(SandboxError):
        _ = current().runtime


@cache
def _sandbox_of(settings: str) -> Sandbox:
    return Sandbox(SandboxConfig(**json.loads(settings)))


@contextmanager
def configured(settings: SandboxConfig) -> Iterator[None]:
    """Give `run` these settings, in this process and in those that it starts meanwhile."""
    earlier = os.environ.get(_SETTINGS)
    os.environ[_SETTINGS] = settings.model_dump_json()
    try:
        yield
    finally:
        del os.environ[_SETTINGS]
        if earlier:
            os.environ[_SETTINGS] = earlier
