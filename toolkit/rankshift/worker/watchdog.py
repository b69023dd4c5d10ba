"""Ends a job in which a rank has fallen silent, or no work gets done, and says where it stands.

A thread on each rank sends rank 0 the main thread's stack every few seconds. Rank 0 sends its own
to the last rank. Time is counted in these beats, so a job that was suspended as a whole goes on.
"""

import signal
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mpi4py import MPI

from rankshift import signals
from rankshift.comm.failure import Failures
from rankshift.comm.world import World, sleep_until
from rankshift.config.job import RanksConfig
from rankshift.processes import die_if_orphaned

_BEAT_S = 2.0
_FRAMES = 12
# A rank whose innermost frame is in one of these is waiting for another.
_WAITING = ("comm/world.py", "comm/tensor_group.py", "comm/mail.py", "/distributed")


class Beat(NamedTuple):
    stack: str
    is_waiting: bool


class Watchdog:
    def __init__(self, world: World, failures: Failures, config: RanksConfig) -> None:
        self._world = world.aside()
        self._failures = failures
        self._config = config
        self._main = threading.get_ident()
        last = world.size - 1
        self._watcher = last if world.rank == 0 else 0
        self._watched: set[int] = set()
        if world.rank == 0:
            self._watched = set(range(1, world.size))
        elif world.rank == last:
            self._watched = {0}
        self._beat_s = min(_BEAT_S, config.stall_seconds / 4, config.silence_seconds / 4)
        self._beats: dict[int, Beat] = {}
        self._silent_beats = Counter[int]()
        self._idle_s = 0.0
        self._most_silent_s = config.stall_seconds
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def reset(self) -> None:
        """Note that work has been done. Only rank 0 acts on the time since then."""
        self._idle_s = 0.0

    @contextmanager
    def strict(self) -> Iterator[None]:
        """Hold the ranks to `ranks.silence_seconds` within the block.

        Outside it, loading and compiling may keep a process's threads from running.
        """
        self._silent_beats = Counter()
        self._most_silent_s = min(self._config.silence_seconds, self._config.stall_seconds)
        yield
        self._most_silent_s = self._config.stall_seconds

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._world.comm.Free()

    def _watch(self) -> None:
        comm = self._world.comm
        sent = MPI.REQUEST_NULL
        with self._failures.end_the_job():
            while not self._closed.wait(self._beat_s):
                die_if_orphaned()
                beat = self._own_beat()
                self._beats[comm.rank] = beat
                if comm.size > 1 and sent.Test():
                    sent = comm.isend(beat, self._watcher)
                self._silent_beats.update(dict.fromkeys(self._watched, 1))
                self._listen()
                self._check_for_a_stall()
            last = [sent, comm.isend(None, self._watcher)] if comm.size > 1 else []
            sleep_until(lambda: self._listen() and MPI.Request.Testall(last))

    def _own_beat(self) -> Beat:
        frames = traceback.extract_stack(sys._current_frames()[self._main], _FRAMES)
        is_waiting = any(name in frames[-1].filename for name in _WAITING)
        return Beat("".join(frames.format()), is_waiting)

    def _listen(self) -> bool:
        """Take in the beats that have come. Returns whether all watched ranks have closed."""
        comm = self._world.comm
        status = MPI.Status()
        while True:
            # MPICH often needs one call to move a message along and a second to see it.
            message = comm.improbe(status=status) or comm.improbe(status=status)
            if not message:
                return not self._watched
            self._silent_beats.pop(status.source, None)
            beat = message.recv()
            if beat:
                self._beats[status.source] = beat
            else:
                self._watched.remove(status.source)

    def _check_for_a_stall(self) -> None:
        """Count one more beat, and end the job if a rank is silent or no work gets done."""
        self._idle_s += self._beat_s
        # srun sends TERM once a rank has died. Others may then hang on it, and are not to blame.
        if signal.SIGTERM in signals.received:
            self._most_silent_s = self._config.stall_seconds
        for rank, beats in self._silent_beats.most_common(1):
            # A stall would otherwise be found first, and blamed on another rank.
            is_stall = self._idle_s >= self._config.stall_seconds and beats > 2
            if is_stall or beats * self._beat_s >= self._most_silent_s:
                self._failures.abort(
                    f"the job stalled: {self._world.name(rank)} has been silent for "
                    f"{beats * self._beat_s:g} s (ranks.silence_seconds). It is frozen, or its "
                    f"node is lost. Its last stack:\n{self._stack_of(rank)}",
                    frozen=rank,
                )
        if self._world.rank == 0 and self._idle_s >= self._config.stall_seconds:
            stuck = min(sorted(self._beats), key=lambda rank: self._beats[rank].is_waiting)
            self._failures.abort(
                f"the job stalled: {self._world.name(stuck)} is stuck, and no rank has finished "
                f"any work in {self._config.stall_seconds:g} s. If its work takes that long, raise "
                f"ranks.stall_seconds. Its stack:\n{self._stack_of(stuck)}"
            )

    def _stack_of(self, rank: int) -> str:
        return self._beats[rank].stack if rank in self._beats else "  none has arrived\n"
