"""A program in a sandbox, from its start to its result."""

import marshal
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from rankshift.errors import UnsupportedError

STARTED = "sandbox-started"
"""A line on stderr that comes just before the program's own. What precedes it is the runtime's."""

Limit = Literal["time", "memory", "processes", "output"]

_KEEPER = str(Path(__file__).with_name("keeper.py"))
_FOR_THE_KEEPER = (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)


class SandboxError(UnsupportedError):
    """A sandbox could not be made, which is no fault of the program that was to run in it."""


@dataclass(frozen=True)
class Result:
    exit_code: int
    """As a shell gives it: 127 if there is no such program, and 128 plus a signal's number."""
    stdout: str
    stderr: str
    limit: Limit | None = None
    """The limit that has ended the program, if one has."""
    is_interrupted: bool = False
    """Whether a signal came to the whole job meanwhile, so that the result says nothing."""


class Running:
    """One thread may wait for it, and any may kill it."""

    def __init__(
        self,
        orders: dict[str, Any],
        stdin: IO[bytes] | int,
        descriptors: list[int],
        output_bytes: int,
    ) -> None:
        """Start a keeper with these orders. It inherits `descriptors`."""
        self._room = output_bytes + len(STARTED) + 1
        self._lock = threading.Lock()
        self._is_killed = False
        self._result: Result | None = None
        self._report = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._report.write(marshal.dumps(orders))
        # The keeper inherits the mask, and takes these signals only when it asks for them.
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _FOR_THE_KEEPER)
        try:
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", _KEEPER, str(self._report.fileno())],
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[self._report.fileno(), *descriptors],
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)

    def wait(self, timeout_seconds: float | None = None) -> Result:
        """Read what the program prints until it ends, and end it after this many seconds."""
        if self._result:
            return self._result
        assert self._keeper.stdout and self._keeper.stderr
        with self._report, self._keeper.stdout as stdout, self._keeper.stderr as stderr:
            printed = {stdout.fileno(): bytearray(), stderr.fileno(): bytearray()}
            try:
                limit = self._read(printed, timeout_seconds)
            finally:
                self._end()
            self._report.seek(0)
            report = self._report.read()
        texts = [each.decode(errors="replace") for each in printed.values()]
        self._result = self._conclude(report, texts[0], texts[1], limit)
        return self._result

    def kill(self) -> None:
        """End the program. When this returns, none of its processes and files are left."""
        self._is_killed = True
        self._end()

    def _end(self) -> None:
        with self._lock:
            self._keeper.send_signal(signal.SIGHUP)
            self._keeper.wait()

    def _read(self, printed: dict[int, bytearray], timeout_seconds: float | None) -> Limit | None:
        """Fill `printed` from its pipes until the keeper has gone, or a limit is passed."""
        began = time.monotonic()
        with selectors.PollSelector() as selector:
            for pipe in printed:
                selector.register(pipe, selectors.EVENT_READ)
            while selector.get_map():
                left_s = None
                if timeout_seconds is not None:
                    left_s = began + timeout_seconds - time.monotonic()
                ready = selector.select(left_s)
                if not ready:
                    return "time"
                for key, _ in ready:
                    data = os.read(key.fd, 2**16)
                    printed[key.fd] += data[: self._room]
                    self._room -= len(data)
                    if self._room < 0:
                        return "output"
                    if not data:
                        selector.unregister(key.fd)
        return None

    def _conclude(self, report: bytes, stdout: str, stderr: str, limit: Limit | None) -> Result:
        runtimes_words, mark, own_words = stderr.partition(f"{STARTED}\n")
        if self._keeper.returncode:
            raise SandboxError(f"its keeper ended with status {self._keeper.returncode}. {stderr}")
        exit_code, keepers_limit, is_interrupted = marshal.loads(report)
        if not (mark or limit or is_interrupted or self._is_killed):
            cause = " ".join(runtimes_words.split())[-300:]
            raise SandboxError(cause or f"it ended with status {exit_code} as it started")
        return Result(exit_code, stdout, own_words, keepers_limit or limit, is_interrupted)
