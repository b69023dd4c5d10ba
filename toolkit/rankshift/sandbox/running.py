"""A program in a sandbox, from its start to its result."""

import marshal
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from rankshift.errors import UnsupportedError
from rankshift.sandbox import keeper
from rankshift.sandbox.visible import python_variables

STARTED = "sandbox-started"
"""A line on stderr that comes just before the program's own. What precedes it is the runtime's."""

Limit = Literal["time", "memory", "processes", "output"]

_FOR_THE_JOB = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)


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
        self, orders: dict[str, Any], stdin: int, rules: int | None, output_bytes: int
    ) -> None:
        """Give these orders to a new keeper. The program is killed once nothing refers to this."""
        self._room = output_bytes + len(STARTED) + 1
        self._lock = threading.Lock()
        self._is_killed = False
        self._report = b""
        self._result: Result | None = None
        with ExitStack() as stack:
            self._line, keepers_end = socket.socketpair()
            # The user's code may have set a default time-out, which makes sockets non-blocking.
            self._line.setblocking(True)
            keepers_end.setblocking(True)
            theirs = [stack.enter_context(keepers_end).fileno(), stdin]
            self._outputs = []
            for _ in ("stdout", "stderr"):
                source, sink = os.pipe()
                self._outputs.append(os.fdopen(source, "rb", buffering=0))
                stack.callback(os.close, sink)
                theirs.append(sink)
            _ask_for_a_keeper(theirs if rules is None else [*theirs, rules])
        self._line.sendall(marshal.dumps(orders))

    def wait(self, timeout_seconds: float | None = None) -> Result:
        """Read what the program prints until it ends, and end it after this many seconds."""
        if self._result:
            return self._result
        with self._outputs[0] as stdout, self._outputs[1] as stderr:
            printed = {stdout.fileno(): bytearray(), stderr.fileno(): bytearray()}
            try:
                limit = self._read(printed, timeout_seconds)
            finally:
                self._end()
        texts = [each.decode(errors="replace") for each in printed.values()]
        self._result = self._conclude(texts[0], texts[1], limit)
        return self._result

    def kill(self) -> None:
        """End the program. When this returns, none of its processes and files are left."""
        self._is_killed = True
        self._end()

    def _end(self) -> None:
        # A line that is closed has given its report.
        with self._lock, suppress(OSError), self._line:
            self._line.shutdown(socket.SHUT_WR)
            self._report = self._line.recv(2**10)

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

    def _conclude(self, stdout: str, stderr: str, limit: Limit | None) -> Result:
        runtimes_words, mark, own_words = stderr.partition(f"{STARTED}\n")
        if not self._report:
            raise SandboxError("a sandbox's keeper was killed, or the node has no room for one.")
        exit_code, keepers_limit, is_interrupted = marshal.loads(self._report)
        if not (mark or limit or is_interrupted or self._is_killed):
            cause = " ".join(runtimes_words.split())[-300:]
            raise SandboxError(cause or f"it ended with status {exit_code} as it started")
        return Result(exit_code, stdout, own_words, keepers_limit or limit, is_interrupted)


def _ask_for_a_keeper(descriptors: list[int]) -> None:
    try:
        socket.send_fds(_keepers_parent()[0], [b"?"], descriptors)
    except ConnectionError:
        _keepers_parent.cache_clear()
        socket.send_fds(_keepers_parent()[0], [b"?"], descriptors)


@cache
def _keepers_parent() -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """Start the process that forks keepers. It ends when the socket to it closes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    theirs.setblocking(True)
    # It inherits the mask, so that the signals to a job leave it and its keepers alone.
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _FOR_THE_JOB)
    try:
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", keeper.__file__],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=python_variables(),
            start_new_session=True,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
        theirs.close()
    return ours, process
