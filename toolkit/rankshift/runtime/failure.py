"""A failure on any rank ends the whole job at once, and its first cause is printed once."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from mpi4py import MPI

from rankshift.errors import InputError, JobError

# Long enough for the rank that failed first to be heard, before another ends the job.
_GRACE_S = 5.0


class Failures:
    def __init__(self, record: Path | None, rank: int) -> None:
        self._record, self._rank = record, rank

    @contextmanager
    def end_the_job(self) -> Iterator[None]:
        """Wraps every thread's work. Without it, the others would wait for this rank for ever."""
        try:
            yield
        except (InputError, JobError) as error:
            self.abort(f"rank {self._rank} failed: {error}\n")
        except BaseException:
            self.abort(f"rank {self._rank} failed:\n{traceback.format_exc()}")

    def abort(self, cause: str) -> NoReturn:
        if self._is_first(cause):
            sys.stderr.write(cause)
            sys.stderr.flush()
            # Launchers drop output that is still on its way when they are told to abort.
            time.sleep(0.2)
        else:
            time.sleep(_GRACE_S)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        MPI.COMM_WORLD.Abort(JobError.exit_status)

    def _is_first(self, cause: str) -> bool:
        if self._record is None:
            return True
        try:
            with self._record.open("x") as file:
                file.write(cause)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True


class Watchdog:
    """Ends a job in which nothing has been heard for too long."""

    def __init__(self, failures: Failures, limit_s: float) -> None:
        self._failures, self._limit_s = failures, limit_s
        self._closed = threading.Event()
        self.reset()
        threading.Thread(target=self._watch, daemon=True).start()

    def reset(self) -> None:
        self._deadline = time.monotonic() + self._limit_s

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(self._deadline - time.monotonic()):
            if time.monotonic() >= self._deadline:
                self._failures.abort(
                    f"the job stalled: no rank finished any work in {self._limit_s:g} s. "
                    "If its work takes that long, raise ranks.stall_seconds.\n"
                )
