"""Messages between the workers and the coordinator's thread on rank 0."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mpi4py import MPI

from rankshift.record.metrics import GroupFacts
from rankshift.rollout.episode import Episode
from rankshift.runtime.world import sleep_until
from rankshift.schedule.messages import Command, Event, Scored, Tick

_TO_HUB, _TO_WORKER = 1, 2


@dataclass(frozen=True)
class Delivery:
    """A scored group on its way into the trajectory buffer."""

    event: Scored
    segment: bytes
    facts: GroupFacts


@dataclass(frozen=True)
class StepReport:
    """The metrics that the ranks found in an update."""

    step: int
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Order:
    """A command, with the segments to train on or the episodes to generate."""

    command: Command
    cargo: tuple[Any, ...] = ()


class Interrupted:
    """A rank has had a signal to stop."""


class Left:
    """A rank's last message."""


Report = Event | Episode | Delivery | StepReport | Interrupted | Left


class WorkerMail:
    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm

    def send(self, report: Report) -> None:
        """Safe from any thread."""
        sleep_until(self._comm.isend(report, 0, _TO_HUB).Test)

    def receive(self, has_other_work: Callable[[], bool]) -> Order | None:
        """The next order, or None if `has_other_work` holds before one comes."""
        message = sleep_until(lambda: self._probe() or self._probe() or has_other_work())
        return message.recv() if isinstance(message, MPI.Message) else None

    def _probe(self) -> MPI.Message | None:
        return self._comm.improbe(0, _TO_WORKER)


class HubMail:
    """Never blocks on a worker: a large message moves only when its receiver comes for it."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._unfinished: list[MPI.Request] = []

    def send(self, rank: int, order: Order) -> None:
        self._unfinished.append(self._comm.isend(order, rank, _TO_WORKER))

    def receive(self, is_late: Callable[[], bool]) -> Report:
        """The next report, or a Tick if `is_late` holds before one comes."""
        message = sleep_until(lambda: self._comm.improbe(MPI.ANY_SOURCE, _TO_HUB) or is_late())
        if MPI.Request.Testsome(self._unfinished):
            self._unfinished = list(filter(None, self._unfinished))
        return message.recv() if isinstance(message, MPI.Message) else Tick()

    def flush(self) -> None:
        sleep_until(lambda: MPI.Request.Testall(self._unfinished))
