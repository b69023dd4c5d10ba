"""A sandbox under each runtime that this machine has."""

import shutil
import sys
import time
from functools import cache

import psutil
import pytest

from rankshift.config.sandbox import SandboxConfig
from rankshift.sandbox import Sandbox, SandboxError

# Apptainer takes ten times as long to start as the others.
RUNTIMES = ["bubblewrap", "landlock", pytest.param("apptainer", marks=pytest.mark.long)]


def settings_for(runtime, folder):
    """Apptainer gets an empty image, which takes its programs from the host."""
    if runtime != "apptainer":
        return {"runtime": runtime}
    if not shutil.which("apptainer"):
        pytest.skip("Apptainer is not installed")
    for name in ("usr", "etc", "proc", "dev", "tmp"):
        (folder / name).mkdir()
    for name in ("bin", "lib", "lib64"):
        (folder / name).symlink_to(f"usr/{name}")
    return {"runtime": runtime, "image": str(folder), "read_only": ["/usr"]}


def maker(runtime, folder):
    """Return a function from further settings to a sandbox."""
    settings = settings_for(runtime, folder)
    make = cache(lambda **others: Sandbox(SandboxConfig(**settings | others)))
    try:
        make().check()
    except SandboxError as error:
        # Nothing but a kernel's own refusal is a reason to skip.
        if not any(word in str(error) for word in ("the kernel", "namespace")):
            raise
        pytest.skip(str(error))
    return make


def python(sandbox, code, *arguments, timeout_seconds=120, **options):
    argv = [sys.executable, "-S", "-c", code, *map(str, arguments)]
    return sandbox.start(argv, **options).wait(timeout_seconds)


def marked(mark):
    """The live processes that have this word on their command line."""
    processes = psutil.process_iter(["cmdline"])
    return [each for each in processes if mark in (each.info["cmdline"] or ())]


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
