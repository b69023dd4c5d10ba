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
    """Whether this process is gone, or is a zombie. False if its id is not known."""
    if not pid:
        return False
    try:
        stat = Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True
    # The state follows the command's name, which is in brackets and may hold some itself.
    state = stat.rpartition(")")[2][1]
    return state in "ZX"


class Failures:
    def __init__(self, record: Path | None, world: World) -> None:
        """`record` is the file in which the first rank to fail writes its cause."""
        self._record = record
        self._world = world
        self._name = world.name(world.rank)

    @contextmanager
    def end_the_job(self) -> Iterator[None]:
        """End the whole job if the block raises.

        It wraps every thread's work. Without it, the others would wait for this rank for ever.
        """
        try:
            yield
        except (InputError, JobError) as error:
            self.abort(f"{self._name} failed: {error}\n")
        except BaseException as error:
            if _AFTER_A_DEATH.search(repr(error)):
                self._look_for_the_dead()
            self.abort(f"{self._name} failed:\n{traceback.format_exc()}")

    def _look_for_the_dead(self) -> None:
        """Watch for a while for a rank on this host that was killed, and blame that one.

        srun names one on another node, and ends this rank meanwhile.
        """
        for _ in range(int(_GRACE_S / 0.05)):
            for rank in range(self._world.size):
                if _has_ended(self._world.pid_of(rank)):
                    self.abort(f"{self._world.name(rank)} was killed, perhaps for memory.\n")
            with suppress(KeyboardInterrupt):
                time.sleep(0.05)

    def abort(self, cause: str, frozen: int | None = None) -> NoReturn:
        """Print the cause if it is the job's first, and end all ranks.

        A `frozen` rank is killed, since it would not hear a launcher's signal to end.
        """
        cause = fit_to_show(cause)
        if self._is_first(cause):
            sys.stderr.write(cause)
            sys.stderr.flush()
            # Launchers drop output that is still on its way when they are told to abort.
            time.sleep(0.2)
        else:
            time.sleep(_GRACE_S)
        pid = None if frozen is None else self._world.pid_of(frozen)
        if pid:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        # Abort calls C's exit, whose handlers would take torch apart under the threads that still
        # compute. The last one to be registered runs first.
        libc.on_exit(libc._exit, None)
        MPI.COMM_WORLD.Abort(JobError.exit_status)

    def _is_first(self, cause: str) -> bool:
        """Record the cause unless some rank has recorded one. Returns whether none had."""
        if self._record is None:
            return True
        try:
            with self._record.open("x") as file:
                file.write(cause)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True
