"""One job at a time in a run folder.

The lock is a POSIX lock, since GPFS keeps `flock` to one node. Its file names the batch job that
took it last.
"""

import errno
import fcntl
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from rankshift import processes
from rankshift.errors import InputError
from rankshift.printing import log
from rankshift.storage import files

PATIENCE_S = 300
"""A file server keeps a lost node's lock until its lease ends: 90 s on NFS, and minutes on some."""
_TAKEN = (errno.EAGAIN, errno.EACCES)
# Closing any descriptor of a file drops the process's POSIX lock on it. So a process never opens
# a lock that it holds, and looks here instead.
_held_here: set[Path] = set()


class FolderLock:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._path = root / "logs/lock"

    def is_held(self) -> bool:
        if self._path.resolve() in _held_here:
            return True
        try:
            with self._path.open() as file:
                # A job of release 0.1.0 holds an flock, which a POSIX lock may not see.
                return _is_taken(fcntl.lockf, file) or _is_taken(fcntl.flock, file)
        except OSError:
            return False

    def last_job(self) -> str | None:
        """The id of the batch job that holds the lock, or that held it last."""
        if self._path.resolve() in _held_here:
            return processes.batch_job_id()
        try:
            job = self._path.read_text(errors="replace")
        except OSError:
            return None
        return job if re.fullmatch(r"\d+(_\d+)?", job) else None

    def is_held_by_another_job(self) -> bool:
        return self.is_held() and not self._names_this_job()

    def check_free(self) -> None:
        """Refuse a folder in use. A job that has started again waits for its own dead ranks."""
        if processes.is_started_again() and self._names_this_job() and self.is_held():
            self._wait()
        if self.is_held():
            job = self.last_job()
            holder = f"another job ({job})" if job else "another job"
            raise InputError(
                f"{holder} is running in {self._root}. Wait for it, or choose another output."
            )

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Hold the folder for one job. The kernel lets go when the process ends."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self.check_free()
        with self._path.open("ab", buffering=0) as file:
            # Whoever has it now may only be `status`, having a look.
            while not self._take(file):
                self.check_free()
            _held_here.add(self._path.resolve())
            try:
                with files.writing(self._path):
                    file.truncate(0)
                    file.write((processes.batch_job_id() or "").encode())
                yield
            finally:
                _held_here.discard(self._path.resolve())

    def _take(self, file: IO[bytes]) -> bool:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in _TAKEN:
                return False
            log.warning("%s allows no locks, so a second job there goes unnoticed.", self._root)
        return True

    def _names_this_job(self) -> bool:
        job = processes.batch_job_id()
        return job is not None and self.last_job() == job

    def _wait(self) -> None:
        log.info("waiting for this job's last attempt to let go of %s", self._root)
        deadline = time.monotonic() + PATIENCE_S
        while self.is_held():
            if time.monotonic() > deadline:
                raise InputError(
                    f"this job's last attempt still holds {self._path} after {PATIENCE_S} s. "
                    "One of its ranks has not ended, or the file server has not noticed."
                )
            time.sleep(0.5)


def _is_taken(lock: Callable[[IO[str], int], object], file: IO[str]) -> bool:
    try:
        lock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in _TAKEN
    return False
