"""A failure on any rank ends the whole job at once, and its first cause is printed once."""

import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from mpi4py import MPI

from rankshift.comm.world import World
from rankshift.errors import InputError, JobError
from rankshift.printing import fit_to_show
from rankshift.processes import libc

# Long enough for the rank that failed first to be heard, before another ends the job.
_GRACE_S = 5.0
# gloo's and NCCL's words, and the signal with which mpiexec ends the others.
_AFTER_A_DEATH = re.compile(r"by peer|remote process exited|Broken pipe|^KeyboardInterrupt")


def _has_ended(pid: int | None) -> bool:
    try:
        return bool(pid) and Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2][1] in "ZX"
    except OSError:
        return True


class Failures:
    def __init__(self, record: Path | None, world: World) -> None:
        self._record, self._world, self._name = record, world, world.name(world.rank)

    @contextmanager
    def end_the_job(self) -> Iterator[None]:
        """Wraps every thread's work. Without it, the others would wait for this rank for ever."""
        try:
            yield
        except (InputError, JobError) as error:
            self.abort(f"{self._name} failed: {error}\n")
        except BaseException as error:
            if _AFTER_A_DEATH.search(repr(error)):
                self._look_for_the_dead()
            self.abort(f"{self._name} failed:\n{traceback.format_exc()}")

    def _look_for_the_dead(self) -> None:
        """srun names one on another node, and ends this rank meanwhile."""
        for _ in range(int(_GRACE_S / 0.05)):
            for rank in range(self._world.size):
                if _has_ended(self._world.pid_of(rank)):
                    self.abort(f"{self._world.name(rank)} was killed, perhaps for memory.\n")
            with suppress(KeyboardInterrupt):
                time.sleep(0.05)

    def abort(self, cause: str, frozen: int | None = None) -> NoReturn:
        """A `frozen` rank would not hear a launcher's signal to end."""
        cause = fit_to_show(cause)
        if self._is_first(cause):
            sys.stderr.write(cause)
            sys.stderr.flush()
            # Launchers drop output that is still on its way when they are told to abort.
            time.sleep(0.2)
        else:
            time.sleep(_GRACE_S)
        if frozen is not None and (pid := self._world.pid_of(frozen)):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        # Abort calls C's exit, whose handlers would take torch apart under the threads that still
        # compute. The last one to be registered runs first.
        libc.on_exit(libc._exit, None)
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
