"""A process for each live object of the user's, so that one can hang or die alone.

A helper imports the user's code once, and forks. That takes milliseconds, and shares its memory.
"""

import gc
import os
import resource
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe

from rankshift.errors import JobError
from rankshift.processes import die_with_parent
from rankshift.storage.code import Code
from rankshift.usercode.helper import DiedError, Helper, Line, Service, answer_calls

CLOSING_SECONDS = 5.0
MOST_PRINTED_BYTES = 2**16


class _Leave(KeyboardInterrupt):
    """Ends a fork. Neither `except Exception` nor an event loop holds it up."""


class Forking:
    """A service whose every copy has a process of its own."""

    def close(self) -> None:
        """Clean up. It is a copy's last call, however that copy ends."""

    def fork(self, pipe: Connection) -> int:
        """Start a copy that answers calls on this pipe, and return its process id."""
        # A collection would write to every object, and so copy the memory that the forks share.
        gc.freeze()
        try:
            pid = os.fork()
        except OSError as error:
            raise JobError(f"cannot start a process for each sample: {error}.") from None
        # On both sides, since either may be first.
        os.setpgid(pid, pid)
        if pid:
            return pid
        try:
            die_with_parent()
            os.set_inheritable(pipe.fileno(), False)
            with _capped_output():
                self._live(pipe)
        finally:
            os._exit(0)

    def reap(self, pid: int) -> None:
        os.waitpid(pid, 0)

    def _live(self, pipe: Connection) -> None:
        def leave(*_: object) -> None:
            raise _Leave

        try:
            signal.signal(signal.SIGHUP, leave)
            answer_calls(pipe, lambda: self)
        finally:
            with suppress(_Leave):
                signal.signal(signal.SIGHUP, signal.SIG_IGN)
            self.close()


@contextmanager
def _capped_output() -> Iterator[None]:
    """Send what this process prints to its stderr, and drop all past MOST_PRINTED_BYTES."""

    def relay() -> None:
        room = MOST_PRINTED_BYTES
        for data in iter(lambda: os.read(source, 2**16), b""):
            with suppress(OSError):
                os.write(log, data[:room])
            room = max(0, room - len(data))
            if not room:
                # This also slows a writer that never stops.
                time.sleep(0.01)

    log = os.dup(2)
    source, sink = os.pipe()
    os.dup2(sink, 1)
    os.dup2(sink, 2)
    os.close(sink)
    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield
    finally:
        sys.stdout.flush()
        os.closerange(1, 3)
        thread.join(0.1)


class EnvProcess(Line):
    """One fork, as its rank sees it."""

    def __init__(self, pipe: Connection, label: str, pid: int) -> None:
        super().__init__(pipe, label)
        self.pid = pid
        self._hang_up = select.poll()
        self._hang_up.register(pipe, select.POLLRDHUP)

    def signal(self, number: signal.Signals) -> None:
        """Send the process a signal. SIGKILL also reaches the processes that it has started."""
        with suppress(ProcessLookupError):
            if number == signal.SIGKILL:
                os.killpg(self.pid, number)
            else:
                os.kill(self.pid, number)

    def wait(self, until: float) -> None:
        """Wait for the process to close its pipe, at most until this monotonic time."""
        self._hang_up.poll(max(0, 1e3 * (until - time.monotonic())))


class EnvProcesses:
    """Starts and ends the forks of one helper. Safe to call from several threads.

    A fork's pipe closes when nothing refers to it.
    """

    def __init__(self, service: Service, code: Code) -> None:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._label = service.label
        self.parent = Helper(service, code)
        self._lock = threading.Lock()
        self._live: set[EnvProcess] = set()
        self.is_closed = False

    def start(self) -> EnvProcess:
        ours, theirs = Pipe()
        with theirs, self._lock:
            if self.is_closed:
                raise JobError("the job is ending.")
            fork = EnvProcess(ours, self._label, self.parent.hand(theirs, "fork"))
            self._live.add(fork)
        return fork

    def end(self, *forks: EnvProcess) -> None:
        """End these forks. Each gets a few seconds to close before it is killed."""
        with self._lock:
            ending = self._live.intersection(forks)
            self._live -= ending
        deadline = time.monotonic() + CLOSING_SECONDS
        for fork in ending:
            fork.signal(signal.SIGHUP)
        for fork in ending:
            fork.wait(deadline)
            fork.signal(signal.SIGKILL)
            with self._lock, suppress(DiedError):
                self.parent.ask("reap", fork.pid)

    def stop(self) -> None:
        """End all forks, and start no more. Calls that are under way fail."""
        with self._lock:
            self.is_closed = True
        self.end(*self._live.copy())

    def close(self) -> None:
        """End the helper. Call it when no thread is left that could be ending a fork."""
        self.parent.close()
