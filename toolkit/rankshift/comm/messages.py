"""What ranks send each other around the coordinator's events and commands.

None of it that goes to rank 0's hub, or comes from there, holds a token: only their addresses.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rankshift.samples.summary import GroupSummary
from rankshift.samples.task import Task
from rankshift.schedule.messages import BatchId, Command, Event, Generated, GroupId, Resumed, Scored


class Address(NamedTuple):
    """A place in the node store."""

    rank: int
    offset: int
    size: int


@dataclass(frozen=True)
class EpisodeReport:
    """An event about samples that are under way, with where their tokens are."""

    event: Generated | Resumed
    requests: dict[tuple[GroupId, int], Address] = field(default_factory=dict)
    """For a turn that any rank may now generate, by its group and its sample's number."""
    results: dict[int, Address] = field(default_factory=dict)
    """Finished turns, by the rank on which their episodes wait. It is told behind the event."""


@dataclass(frozen=True)
class UnscoredGroup:
    """A group that still needs the scorers that run on a device."""

    name: GroupId
    address: Address


@dataclass(frozen=True)
class ScoredGroup:
    """A group that can be trained on, and lies at this address as an HDF5 image."""

    event: Scored
    address: Address
    summary: GroupSummary
    advantages: list[float] | None = None
    """The group's own, if it has any. Its trainers must cut it as its scorer has."""


class ToTrain(NamedTuple):
    """What a trainer needs to know of a `ScoredGroup`."""

    name: GroupId
    address: Address
    advantages: list[float] | None


@dataclass(frozen=True)
class UpdateReport:
    """The metrics that the ranks found in an update."""

    step: int
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Measured:
    """The summed losses of some of a step's held-out micro-batches."""

    step: int
    losses: dict[BatchId, float]


@dataclass(frozen=True)
class Archived:
    """One `Archive` of this step has been carried out."""

    step: int


class Interrupted:
    """A rank has had a signal to stop."""


class Left:
    """A worker, or a server thread, will ask nothing more of any other rank."""


Report = (
    Event
    | EpisodeReport
    | UnscoredGroup
    | ScoredGroup
    | UpdateReport
    | Measured
    | Archived
    | Interrupted
    | Left
)
"""What goes to the hub."""


@dataclass(frozen=True)
class EngineCall:
    """From an engine's leader: what it is about to ask of that engine."""

    method: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Message:
    """What goes to a worker, which carries out one after the other."""

    command: Command | EngineCall
    payload: tuple[Any, ...] = ()
    """For each part of a Generate, its task or its requests' addresses. For a Score, the group's
    address. For a Train, a `ToTrain` for each group."""


@dataclass(frozen=True)
class Begin:
    """Start a group whose episodes need no engine."""

    name: GroupId
    task: Task


@dataclass(frozen=True)
class Deliver:
    """Give this rank's episodes the turns that another rank has generated for them."""

    address: Address


@dataclass(frozen=True)
class Archive:
    """Write these groups of this node to a file, and free their memory."""

    step: int
    path: Path
    filed_under: int
    """The step that the file gives them. For an evaluation that is its version."""
    addresses: dict[int, Address]
    """By each group's position in the whole archive."""


@dataclass(frozen=True)
class Fetch:
    """From a rank on another node, which waits for the values."""

    addresses: list[Address]
    remove: bool
    sender: int
    number: int


class Finish:
    """The job is stopping. Answer with `Left`, behind the errands that have come so far."""


class Shutdown:
    """All have left, so nobody can need the server thread any more."""


Errand = Begin | Deliver | Archive | Fetch | Finish | Shutdown
"""What goes to a rank's server thread, which answers whatever its worker is busy with."""
