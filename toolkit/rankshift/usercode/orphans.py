"""Ends what a fork has started, also in a session of its own, which no signal to it reaches."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from rankshift.processes import libc

_PR_SET_CHILD_SUBREAPER = 36


class Orphans:
    """Those of this process's forks. Each fork must call `adopt`, to keep its own till it ends."""

    def __init__(self) -> None:
        self.adopt()
        self._spared = _children()

    @staticmethod
    def adopt() -> None:
        """Become the parent of each descendant whose own parent ends."""
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def spare(self, pid: int) -> None:
        self._spared.add(pid)

    def end_those_of(self, pid: int) -> None:
        """Call it when that fork has ended. Each round's victims leave their children to us."""
        self._spared.discard(pid)
        while True:
            orphans = _children() - self._spared
            if not orphans:
                return
            for orphan in orphans:
                os.kill(orphan, signal.SIGKILL)
            for orphan in orphans:
                os.waitpid(orphan, 0)


def _children() -> set[int]:
    """Orphans go to a process's first thread."""
    pid = os.getpid()
    with suppress(FileNotFoundError):
        return set(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    return set()
