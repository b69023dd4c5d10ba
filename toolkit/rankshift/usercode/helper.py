"""A fresh process in which the user's functions run: no GPU, no MPI, and it can be killed."""

import os
import pkgutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from queue import Empty, LifoQueue
from typing import Any, NamedTuple

from rankshift import printing
from rankshift.errors import InputError, JobError
from rankshift.processes import clean_environment, die_with_parent
from rankshift.storage.code import Code
from rankshift.usercode.frozen import Importer
from rankshift.usercode.functions import run_tasks_until_readable
from rankshift.usercode.randomness import seed_global_generators

_IMPORT_SECONDS = 600.0
_FOR_THE_RANK = (signal.SIGUSR2, signal.SIGTERM)
_SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
}


@contextmanager
def _signals_held() -> Iterator[None]:
    """Block the rank's signals. A child inherits that, and so is safe until it has its handlers."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _FOR_THE_RANK)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


class Service(NamedTuple):
    """The object whose methods a helper serves. It is built from `settings` and the Code."""

    kind: str
    settings: Any
    label: str
    """The name by which messages call what it runs."""


class DiedError(JobError):
    """The process has ended, and has not said why."""


class Line:
    """The rank's end of a pipe to a process that serves calls."""

    def __init__(self, pipe: Connection, label: str) -> None:
        self._pipe = pipe
        self._label = label

    def ask(
        self, method: str, *arguments: Any, seed: int = 0, timeout_s: float | None = _IMPORT_SECONDS
    ) -> Any:
        """Call a method in the process, and return its result. After any error, close the line."""
        return self._ask((method, arguments, seed), timeout_s)

    def _ask(self, question: Any, timeout_s: float | None) -> Any:
        try:
            self._pipe.send(question)
            if not self._pipe.poll(timeout_s):
                raise TimeoutError(f"{self._label} gave no answer in {timeout_s:g} s")
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise DiedError(f"the process that ran {self._label} {self._ending()}.") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _ending(self) -> str:
        return "ended"


class Helper(Line):
    """One helper process. Start it from a thread that outlives it."""

    def __init__(self, service: Service, code: Code) -> None:
        ours, theirs = Pipe()
        super().__init__(ours, service.label)
        with theirs, _signals_held():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=clean_environment() | _SETTINGS,
                start_new_session=True,
            )
        try:
            loaded = self._ask((service.kind, service.settings, code), _IMPORT_SECONDS)
        except BaseException:
            self.close()
            raise
        self.code: Code = loaded[0]
        self.modules: list[str] = loaded[1]

    def hand(self, pipe: Connection, method: str) -> Any:
        """Call a method with this pipe, which pickle cannot carry."""
        self._pipe.send(None)
        send_handle(self._pipe, pipe.fileno(), self._process.pid)
        return self.ask(method)

    def kill(self) -> None:
        """End the helper, and whatever a function has started. Safe from any thread."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._pipe.close()

    def _ending(self) -> str:
        return f"ended with status {self._process.wait()}"


class HelperPool:
    """Keeps as many helpers as have been needed at once. Safe to call from several threads."""

    def __init__(self, service: Service, code: Code, on_failure: Callable[[], object]) -> None:
        """Time-outs can follow one another for long. `on_failure` shows that this is no stall."""
        self._service = service
        self._code = code
        self._on_failure = on_failure
        self._busy: set[Helper] = set()
        self.is_closed = False
        self._idle: LifoQueue[Helper] = LifoQueue()
        self._idle.put(Helper(service, code))

    def ask(self, method: str, *arguments: Any, seed: int, timeout_s: float) -> Any:
        """Call a method in a helper that is idle or new. One that runs out of time is killed."""
        self._check_open()
        try:
            helper = self._idle.get_nowait()
        except Empty:
            helper = Helper(self._service, self._code)
        self._busy.add(helper)
        try:
            self._check_open()
            answer = helper.ask(method, *arguments, seed=seed, timeout_s=timeout_s)
        except BaseException:
            helper.close()
            self._on_failure()
            raise
        finally:
            self._busy.discard(helper)
        self._idle.put(helper)
        # `close` may have passed by between the answer and now.
        if self.is_closed:
            self._close_idle()
        return answer

    def _check_open(self) -> None:
        if self.is_closed:
            raise JobError("the job is ending.")

    def close(self) -> None:
        """End all helpers. Calls that are under way fail."""
        self.is_closed = True
        for helper in list(self._busy):
            helper.kill()
        self._close_idle()

    def _close_idle(self) -> None:
        with suppress(Empty):
            while True:
                self._idle.get_nowait().close()


def answer_calls(pipe: Connection, service: Callable[[], Any]) -> None:
    """Build the service, and answer calls to it until the pipe closes or a call fails."""
    try:
        served = service()
        handed: list[Connection] = []
        while True:
            run_tasks_until_readable(pipe.fileno())
            question = pipe.recv()
            if not question:
                handed.append(Connection(recv_handle(pipe)))
                continue
            method, arguments, seed = question
            # A function that draws random numbers gets the same ones in whichever helper it runs.
            seed_global_generators(seed)
            pipe.send(getattr(served, method)(*handed, *arguments))
            handed.clear()
    except (InputError, JobError, TimeoutError) as error:
        pipe.send(error)
    except (EOFError, ConnectionError):
        return


@printing.forgiving()
def _serve(pipe: Connection) -> None:
    def build() -> Any:
        kind, settings, code = pipe.recv()
        importer = Importer(code)
        sys.meta_path.insert(0, importer)
        service = pkgutil.resolve_name(kind)(settings, code)
        pipe.send((importer.imported(), list(sys.modules)))
        return service

    answer_calls(pipe, build)


if __name__ == "__main__":
    die_with_parent()
    # Slurm signals every process of a job. The rank decides when its helpers end.
    for number in _FOR_THE_RANK:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FOR_THE_RANK)
    sys.path.append(os.getcwd())
    _serve(Connection(int(sys.argv[1])))
