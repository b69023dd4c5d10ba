"""One job at a time in a run folder."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rankshift.errors import InputError
from rankshift.printing import log


class FolderLock:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._path = root / "logs/lock"

    def is_held(self) -> bool:
        try:
            with self._path.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def check_free(self) -> None:
        if self.is_held():
            raise InputError(
                f"another job is running in {self._root}. Wait for it, or choose another output."
            )

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Hold the folder for one job. The kernel lets go when the process ends."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a") as file:
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    # It may only have been `status`, having a look.
                    self.check_free()
                    continue
                except OSError:
                    log.warning(
                        "%s allows no locks, so a second job there goes unnoticed.", self._root
                    )
                break
            yield
