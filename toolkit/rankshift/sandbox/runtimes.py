"""For each runtime, the command that confines a program."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from rankshift.sandbox import landlock, seccomp
from rankshift.sandbox.keeper import RULES
from rankshift.sandbox.visible import SYSTEM, is_within, outermost, python_paths, python_variables

WORK = "work"
TEMPORARY = "tmp"
"""The two folders that a program may write in, by their names in the sandbox's own folder."""

_WORK_INSIDE = "/sandbox"
_SOCKET_INSIDE = "/run/rankshift/endpoint"
_RELAY_INSIDE = "/run/rankshift/relay.py"
_RELAY = str(Path(__file__).with_name("relay.py"))
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_HOST_PATH = f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin"


class Endpoint(NamedTuple):
    """The one server that a sandbox may reach. It listens on loopback and on a Unix socket."""

    port: int
    socket_path: str


@dataclass(frozen=True)
class Request:
    """What a runtime is asked to confine."""

    argv: list[str]
    folder: Path
    variables: dict[str, str]
    read_only: list[str]
    endpoint: Endpoint | None
    image: str | None
    opened: ExitStack
    """Closes what a runtime opens, once the program has been started."""


@dataclass(frozen=True)
class Launch:
    """What keeper.py needs to start a program."""

    argv: list[str]
    variables: dict[str, str]
    rules: int | None = None
    """A descriptor, which the program gets as `RULES`."""
    filter: bytes = b""


class Runtime(NamedTuple):
    launch: Callable[[Request], Launch]
    own_threads: int = 0
    """How many processes and threads the runtime may add to the program's."""
    has_own_users: bool = False
    """Whether a sandbox always has a user namespace."""


def _bubblewrap(request: Request) -> Launch:
    rules = request.opened.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
    rules.write(seccomp.for_namespaces())
    rules.seek(0)
    command = [_program("bwrap"), "--unshare-all", "--unshare-user", "--die-with-parent"]
    command += ["--cap-drop", "ALL", "--seccomp", str(RULES), "--hostname", "sandbox"]
    command += ["--proc", "/proc", "--dev", "/dev"]
    for source, target in _writable_mounts(request):
        command += ["--bind", source, target]
    for source, target in _read_only_mounts(request, _all_readable(*request.read_only)):
        command += ["--ro-bind", source, target]
    for target in ("/proc", "/dev", "/"):
        command += ["--remount-ro", target]
    command += ["--chdir", _WORK_INSIDE, "--", *_with_relay(request, sys.executable)]
    return Launch(command, _on_the_host(request, _WORK_INSIDE, "/tmp"), rules.fileno())


def _apptainer(request: Request) -> Launch:
    if not request.image:
        raise OSError("it needs sandbox.image")
    program = _program("apptainer", "singularity")
    command = [program, "--silent", "exec", "--containall", "--cleanenv", "--no-eval"]
    command += ["--net", "--network", "none", "--no-mount", "cwd,hostfs,bind-paths,home,tmp,sys"]
    if os.getuid() == 0:
        command.append("--no-privs")
    for source, target in _writable_mounts(request):
        command += ["--bind", f"{source}:{target}"]
    # The image has a system of its own, which a Python in the host's /usr must not cover.
    python = outermost(python_paths())
    python = [path for path in python if not any(is_within(path, each) for each in SYSTEM)]
    for source, target in _read_only_mounts(request, python + outermost(request.read_only)):
        command += ["--bind", f"{source}:{target}:ro"]
    # Apptainer does not let a variable set HOME.
    command += ["--pwd", _WORK_INSIDE, request.image, "env", f"HOME={_WORK_INSIDE}"]
    command += _with_relay(request, "python3")
    inside = {"APPEND_PATH": os.path.dirname(sys.executable), "TMPDIR": "/tmp"} | request.variables
    prefix = os.path.basename(program).upper()
    variables = {f"{prefix}ENV_{name}": value for name, value in inside.items()}
    variables["PATH"] = os.environ.get("PATH", os.defpath)
    variables[f"{prefix}_TMPDIR"] = str(request.folder)
    return Launch(command, variables)


def _landlock(request: Request) -> Launch:
    readable = [*_all_readable(*request.read_only), "/proc/cpuinfo", "/proc/meminfo"]
    writable = [str(request.folder / WORK), str(request.folder / TEMPORARY), *_DEVICES]
    port = request.endpoint.port if request.endpoint else None
    ruleset = landlock.ruleset(readable, writable, port)
    request.opened.callback(os.close, ruleset)
    rules = seccomp.for_landlock(bool(port), landlock.version() >= landlock.SCOPES_SIGNALS)
    return Launch(request.argv, _unconfined(request).variables, ruleset, rules)


def _unconfined(request: Request) -> Launch:
    places = (str(request.folder / WORK), str(request.folder / TEMPORARY))
    return Launch(request.argv, _on_the_host(request, *places))


RUNTIMES = {
    "apptainer": Runtime(_apptainer, own_threads=48),
    "bubblewrap": Runtime(_bubblewrap, own_threads=2, has_own_users=True),
    "landlock": Runtime(_landlock),
    "none": Runtime(_unconfined),
}


def _on_the_host(request: Request, home: str, temporary: str) -> dict[str, str]:
    """Return the variables for the host's own programs. They would mislead those of an image."""
    places = {"PATH": _HOST_PATH, "HOME": home, "TMPDIR": temporary}
    return places | python_variables() | request.variables


def _program(*names: str) -> str:
    for name in names:
        path = shutil.which(name)
        if path:
            return os.path.abspath(path)
    raise OSError(f"{names[0]} is not on PATH")


@lru_cache(maxsize=16)
def _all_readable(*read_only: str) -> list[str]:
    """Looking up so many paths is slow on a cluster's file system."""
    return outermost([*SYSTEM, *python_paths(), *read_only])


def _writable_mounts(request: Request) -> list[tuple[str, str]]:
    temporary = str(request.folder / TEMPORARY)
    return [
        (str(request.folder / WORK), _WORK_INSIDE),
        (temporary, "/tmp"),
        (temporary, "/dev/shm"),
    ]


def _read_only_mounts(request: Request, paths: list[str]) -> list[tuple[str, str]]:
    mounts = [(path, path) for path in paths]
    if request.endpoint:
        mounts += [(str(request.endpoint.socket_path), _SOCKET_INSIDE), (_RELAY, _RELAY_INSIDE)]
    return mounts


def _with_relay(request: Request, python: str) -> list[str]:
    if not request.endpoint:
        return request.argv
    port = str(request.endpoint.port)
    return [python, "-I", "-S", _RELAY_INSIDE, port, _SOCKET_INSIDE, *request.argv]
