"""Carries messages between the workers, their server threads and rank 0's hub, over MPI."""

from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from rankshift.comm.messages import Errand, Fetch, Message, Report
from rankshift.comm.world import sleep_until
from rankshift.schedule.messages import Tick

_TO_HUB = 1
_TO_WORKER = 2
_TO_SERVER = 3
# Several threads may wait for answers, so each has a tag. MPI promises tags up to 32,767.
_ANSWER_TAGS = range(100, 32_768)


class _Outbox:
    """Never blocks on a receiver: a large message moves only when that comes for it."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._unfinished: list[MPI.Request] = []

    def send(self, value: Any, rank: int, tag: int) -> None:
        self._unfinished.append(self._comm.isend(value, rank, tag))

    def tidy(self) -> None:
        if self._unfinished and MPI.Request.Testsome(self._unfinished):
            self._unfinished = list(filter(None, self._unfinished))

    def flush(self) -> None:
        sleep_until(lambda: MPI.Request.Testall(self._unfinished))


class WorkerMail:
    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._answers = _Outbox(comm)

    def send(self, report: Report) -> None:
        """Safe from any thread."""
        sleep_until(self._comm.isend(report, 0, _TO_HUB).Test)

    def pass_on(self, rank: int, message: Message) -> None:
        sleep_until(self._comm.isend(message, rank, _TO_WORKER).Test)

    def receive(self, has_other_work: Callable[[], bool]) -> Message | None:
        """The worker's next message, or None if `has_other_work` holds before one comes."""

        def probe() -> MPI.Message | None:
            return self._comm.improbe(MPI.ANY_SOURCE, _TO_WORKER)

        found = sleep_until(lambda: probe() or probe() or has_other_work())
        return found.recv() if isinstance(found, MPI.Message) else None

    def ask(self, rank: int, request: Fetch) -> None:
        """Safe from any thread."""
        sleep_until(self._comm.isend(request, rank, _TO_SERVER).Test)

    def wait_for_answer(self, rank: int, number: int) -> Any:
        tag = _ANSWER_TAGS[number % len(_ANSWER_TAGS)]
        return sleep_until(lambda: self._comm.improbe(rank, tag)).recv()

    def next_errand(self, longest_pause_s: float) -> Errand:
        """For the server thread alone, as is `answer`."""

        def probe() -> MPI.Message | None:
            self._answers.tidy()
            return self._comm.improbe(MPI.ANY_SOURCE, _TO_SERVER)

        return sleep_until(probe, longest_pause_s).recv()

    def answer(self, rank: int, number: int, value: Any) -> None:
        self._answers.send(value, rank, _ANSWER_TAGS[number % len(_ANSWER_TAGS)])

    def flush_answers(self) -> None:
        self._answers.flush()


class HubMail:
    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._outbox = _Outbox(comm)

    def send(self, rank: int, message: Message) -> None:
        self._outbox.send(message, rank, _TO_WORKER)

    def send_errand(self, rank: int, errand: Errand) -> None:
        self._outbox.send(errand, rank, _TO_SERVER)

    def receive(self, is_late: Callable[[], bool]) -> Report:
        """The next report, or a Tick if `is_late` holds before one comes."""
        found = sleep_until(lambda: self._comm.improbe(MPI.ANY_SOURCE, _TO_HUB) or is_late())
        self._outbox.tidy()
        return found.recv() if isinstance(found, MPI.Message) else Tick()

    def flush(self) -> None:
        self._outbox.flush()
