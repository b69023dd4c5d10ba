"""Chooses a runtime that works on this node, and starts programs in it."""

import os
import platform
import re
import shutil
import socket
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from rankshift.config.sandbox import SandboxConfig
from rankshift.printing import log
from rankshift.sandbox.running import STARTED, Result, Running, SandboxError
from rankshift.sandbox.runtimes import RUNTIMES, TEMPORARY, WORK, Endpoint, Request, Runtime

Files = Mapping[str, str | bytes]

_VARIABLES = {
    "LANG": "C.UTF-8",
    "USER": "sandbox",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
}
_TRIAL_SECONDS = 120.0
# Room for the threads that the user's other processes may start, where all are counted together.
_OTHERS_THREADS = 8192


class _Program(NamedTuple):
    """The arguments of `Sandbox.start`."""

    argv: Sequence[str]
    files: Files | None = None
    stdin: str | bytes | socket.socket = ""
    variables: Mapping[str, str] | None = None
    read_only: Sequence[str | Path] = ()
    endpoint: Endpoint | None = None
    cpu_seconds: int | None = None


class Sandbox:
    """Starts programs under one run's settings. Safe to call from several threads."""

    def __init__(self, settings: SandboxConfig) -> None:
        self.settings = settings
        self.passed_over: dict[str, str] = {}
        """Why each runtime that was tried does not work."""

    @cached_property
    def runtime(self) -> str:
        """The name of the first runtime that works here. Raises SandboxError if none does."""
        settings = self.settings
        for key, paths in (("image", [settings.image]), ("read_only", settings.read_only)):
            for path in filter(None, paths):
                if not os.path.exists(path):
                    raise SandboxError(
                        f"sandbox.{key}: there is no {path}. Name a path that all nodes have."
                    )
        names: list[str] = [settings.runtime]
        if settings.runtime == "auto":
            names = ["apptainer"] * bool(settings.image) + ["bubblewrap", "landlock"]
        for name in names:
            try:
                self._try(name)
            except (OSError, SandboxError) as error:
                self.passed_over[name] = str(error).rstrip(".")
            else:
                return name
        causes = " ".join(f"{name}: {cause}." for name, cause in self.passed_over.items())
        raise SandboxError(
            f"sandbox.runtime is {settings.runtime}, and no sandbox starts on "
            f"{socket.gethostname()}. {causes} Install bubblewrap, or set sandbox.image for "
            "Apptainer, or accept the risk with sandbox.runtime=none."
        )

    def check(self) -> None:
        """Refuse a node on which no runtime works, and warn where the image is not used."""
        if self.runtime != "apptainer" and "apptainer" in self.passed_over:
            log.warning(
                f"code runs in {self.runtime}, without sandbox.image, since Apptainer fails: "
                f"{self.passed_over['apptainer']}."
            )

    def run(
        self,
        argv: Sequence[str],
        *,
        files: Files | None = None,
        stdin: str | bytes = "",
        timeout_seconds: float | None,
        cpu_seconds: int | None = None,
    ) -> Result:
        """Run a program to its end, and once more if a signal to the job has come between."""
        while True:
            running = self.start(argv, files=files, stdin=stdin, cpu_seconds=cpu_seconds)
            result = running.wait(timeout_seconds)
            if not result.is_interrupted:
                return result

    def start(
        self,
        argv: Sequence[str],
        *,
        files: Files | None = None,
        stdin: str | bytes | socket.socket = "",
        variables: Mapping[str, str] | None = None,
        read_only: Sequence[str | Path] = (),
        endpoint: Endpoint | None = None,
        cpu_seconds: int | None = None,
    ) -> Running:
        """Start a program in a new folder that holds `files`. Someone must then wait for it.

        It sees the paths of `read_only` under their own names. With an `endpoint` it can connect
        to that port of 127.0.0.1. A socket as `stdin` lets two sandboxes talk to each other.
        `cpu_seconds` limits each of its processes, whatever else the node has to do.
        """
        if isinstance(argv, str) or not argv:
            raise ValueError(f"argv must be a list such as ['python3', 'main.py'], not {argv!r}.")
        if any("\0" in str(word) for word in argv):
            raise ValueError("argv must be free of null characters.")
        name = self.runtime
        program = _Program(argv, files, stdin, variables, read_only, endpoint, cpu_seconds)
        try:
            return self._start(name, program)
        except OSError as error:
            raise SandboxError(f"a sandbox does not start under {name}: {error}.") from None

    def _try(self, name: str) -> None:
        """Run Python under a runtime, and see that it cannot read a file of the host's."""
        if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
            raise OSError("the kernel lists no children in /proc, so no limit could be kept")
        with tempfile.NamedTemporaryFile(prefix="rankshift-") as outside:
            code = f"import os; print('ready', flush=True); os.open({outside.name!r}, os.O_RDONLY)"
            running = self._start(name, _Program(["python3", "-S", "-c", code]))
            result = running.wait(_TRIAL_SECONDS)
        if result.is_interrupted:
            self._try(name)
        elif result.stdout != "ready\n":
            cause = " ".join(result.stderr.split())[-300:] or f"it passes the {result.limit} limit"
            raise SandboxError(f"python3 does not start in it ({cause})")
        elif result.exit_code == 0 and name != "none":
            raise SandboxError(f"it does not hide {tempfile.gettempdir()}")

    def _start(self, name: str, program: _Program) -> Running:
        settings = self.settings
        runtime = RUNTIMES[name]
        memory_bytes = int(settings.memory_gib * 2**30)
        threads = settings.max_processes + runtime.own_threads
        limits = _with_limits(runtime, memory_bytes, threads, program.cpu_seconds)
        read_only = [*settings.read_only, *program.read_only]
        with ExitStack() as opened, ExitStack() as on_failure:
            folder = Path(tempfile.mkdtemp(prefix="rankshift-sandbox-"))
            on_failure.callback(shutil.rmtree, folder)
            _fill(folder, program.files or {})
            request = Request(
                argv=[*limits, *map(os.fspath, program.argv)],
                folder=folder,
                variables=_VARIABLES | dict(program.variables or {}),
                read_only=[os.path.abspath(path) for path in read_only],
                endpoint=program.endpoint,
                image=settings.image,
                opened=opened,
            )
            launch = runtime.launch(request)
            orders = {
                "argv": launch.argv,
                "variables": launch.variables,
                "filter": launch.filter,
                "work": str(folder / WORK),
                "writable": [str(folder / WORK), str(folder / TEMPORARY)],
                "own_folder": str(folder),
                "memory_bytes": memory_bytes,
                "threads": threads,
            }
            source = _as_descriptor(program.stdin, folder, opened)
            output_bytes = int(settings.max_output_mib * 2**20)
            running = Running(orders, source, launch.rules, output_bytes)
            on_failure.pop_all()
        return running


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content


def _fill(folder: Path, files: Files) -> None:
    (folder / WORK).mkdir()
    (folder / TEMPORARY).mkdir()
    for name, content in files.items():
        if os.path.isabs(name) or ".." in Path(name).parts:
            raise ValueError(f"files: {name!r} must be a path within the sandbox's own folder.")
        path = folder / WORK / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_as_bytes(content))
        path.chmod(0o700)


def _as_descriptor(stdin: str | bytes | socket.socket, folder: Path, opened: ExitStack) -> int:
    if isinstance(stdin, socket.socket):
        return stdin.fileno()
    # Landlock lets a program open /dev/stdin only if that file lies in one of its own folders.
    file = opened.enter_context(tempfile.TemporaryFile(dir=folder / TEMPORARY))  # noqa: SIM115
    file.write(_as_bytes(stdin))
    file.seek(0)
    return file.fileno()


def _with_limits(
    runtime: Runtime, memory_bytes: int, threads: int, cpu_seconds: int | None
) -> list[str]:
    """Return a command that sets the kernel's limits inside the sandbox, and runs its arguments.

    They hold between two looks of the keeper, which alone sees the sum over all processes.
    """
    kernel = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if runtime.has_own_users and kernel >= (5, 14):
        # Twice the limit, so that the keeper sees it passed and can name it.
        most_threads = 2 * threads
    else:
        on_this_node = Path("/proc/loadavg").read_text().split()[3].partition("/")[2]
        most_threads = threads + int(on_this_node) + _OTHERS_THREADS
    limits = [
        "ulimit -c 0",
        f"ulimit -d {memory_bytes // 1024}",
        f"ulimit -f {memory_bytes // 512}",
        # dash has another letter for it than bash.
        f"ulimit -u {most_threads} || ulimit -p {most_threads}",
    ]
    if cpu_seconds:
        # The lower one sends SIGXCPU, by which the keeper knows the cause.
        limits += [f"ulimit -t {cpu_seconds + 1}", f"ulimit -S -t {cpu_seconds}"]
    script = f'{{ {"; ".join(limits)}; }} 2>/dev/null; echo {STARTED} >&2; exec "$@"'
    return ["/bin/sh", "-c", script, "sandbox"]
