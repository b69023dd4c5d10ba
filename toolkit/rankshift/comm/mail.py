"""Messages between the workers and the coordinator's thread on rank 0."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from mpi4py import MPI

from rankshift.algorithm.presets import Algorithm
from rankshift.comm.world import sleep_until
from rankshift.episodes.group_state import Episode
from rankshift.hub.metrics import GroupFacts
from rankshift.samples import Group
from rankshift.schedule.messages import (
    Command,
    Event,
    Generated,
    GroupId,
    Kind,
    Resumed,
    Scored,
    Tick,
)
from rankshift.storage import trajectories
from rankshift.train.batching import train_tokens

_TO_HUB, _TO_WORKER, _TO_HOME = 1, 2, 3


@dataclass(frozen=True)
class Delivery:
    """A scored group on its way into the trajectory buffer."""

    event: Scored
    segment: bytes
    facts: GroupFacts

    @classmethod
    def of(cls, name: GroupId, group: Group, algorithm: Algorithm, facts: GroupFacts) -> "Delivery":
        event = Scored(name, 0, 0)
        if name.kind is Kind.TRAINING:
            work = algorithm.divisor(group), train_tokens(group, algorithm)
            rewards = tuple(s.reward for s in group.samples if s.reward is not None)
            event = Scored(name, *work, algorithm.is_flat(group), rewards)
        return cls(event, trajectories.encode([group]), facts)


@dataclass(frozen=True)
class Parcel:
    """An event, with the samples that the hub must keep until they go on or are scored."""

    event: Generated | Resumed
    episodes: list[Episode]
    for_home: tuple[Episode, ...] = ()
    """Their environments live on other ranks. The hub passes them on, behind the event."""


@dataclass(frozen=True)
class Case:
    """A group whose reward functions have run, on its way to the frozen models."""

    name: GroupId
    group: Group
    facts: GroupFacts
    exchanges: list[tuple[Any, Any] | None]
    """Each sample's prompt and completion, as a reward gets them. None for one that is lost."""


@dataclass(frozen=True)
class UpdateReport:
    """The metrics that the ranks found in an update."""

    step: int
    metrics: dict[str, Any]


class Score:
    """The hub has put these groups together, and any rank can run their rewards."""


@dataclass(frozen=True)
class Call:
    """From a cell's leader: what it is about to ask of its engine."""

    method: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Order:
    """A command, with its segments or episodes."""

    command: Command | Score | Call
    cargo: tuple[Any, ...] = ()


class Interrupted:
    """A rank has had a signal to stop."""


class Left:
    """A rank's last message."""


Report = Event | Parcel | Case | Delivery | UpdateReport | Interrupted | Left


class WorkerMail:
    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm

    def send(self, report: Report) -> None:
        """Safe from any thread."""
        sleep_until(self._comm.isend(report, 0, _TO_HUB).Test)

    def pass_on(self, rank: int, order: Order) -> None:
        sleep_until(self._comm.isend(order, rank, _TO_WORKER).Test)

    def receive(self, has_other_work: Callable[[], bool]) -> Order | None:
        """The next order, or None if `has_other_work` holds before one comes."""
        message = sleep_until(lambda: self._probe() or self._probe() or has_other_work())
        return message.recv() if isinstance(message, MPI.Message) else None

    def calls(self) -> Iterator[Episode]:
        """The episodes that come home, until the job stops. A thread of its own reads these."""
        probe = partial(self._comm.improbe, 0, _TO_HOME)
        return iter(lambda: sleep_until(probe).recv(), None)

    def _probe(self) -> MPI.Message | None:
        return self._comm.improbe(MPI.ANY_SOURCE, _TO_WORKER)


class HubMail:
    """Never blocks on a worker: a large message moves only when its receiver comes for it."""

    def __init__(self, comm: MPI.Intracomm, cell_size: int) -> None:
        self._comm, self._cell_size = comm, cell_size
        self._unfinished: list[MPI.Request] = []

    def send(self, cell: int, order: Order) -> None:
        self._unfinished.append(self._comm.isend(order, cell * self._cell_size, _TO_WORKER))

    def send_home(self, cell: int, episode: Episode | None) -> None:
        """None goes to all of the cell's ranks."""
        for seat in range(1 if episode else self._cell_size):
            rank = cell * self._cell_size + seat
            self._unfinished.append(self._comm.isend(episode, rank, _TO_HOME))

    def receive(self, is_late: Callable[[], bool]) -> tuple[int, Report]:
        """The next report with its sender, or a Tick if `is_late` holds before one comes."""
        status = MPI.Status()
        message = sleep_until(
            lambda: self._comm.improbe(MPI.ANY_SOURCE, _TO_HUB, status) or is_late()
        )
        if MPI.Request.Testsome(self._unfinished):
            self._unfinished = list(filter(None, self._unfinished))
        sender = status.source // self._cell_size
        return sender, message.recv() if isinstance(message, MPI.Message) else Tick()

    def flush(self) -> None:
        sleep_until(lambda: MPI.Request.Testall(self._unfinished))
