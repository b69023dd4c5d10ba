"""The coordinator's vocabulary: events come in from ranks, and commands go out to them.

A step is a batch of samples, an update is a step of the optimizer, and a version is a published
set of weights. Each has its own count, and no rank works out one from another.

Commands go to engines, and events name them: engine `n` is ranks `n * tensor_parallel` and on.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

HUB = -1
"""The address of whoever drives the coordinator."""


class Role(StrEnum):
    ROLLOUT = "rollout"
    TRAINING = "training"

    @property
    def other(self) -> "Role":
        return Role.TRAINING if self is Role.ROLLOUT else Role.ROLLOUT


class Kind(StrEnum):
    TRAINING = "training"
    EVALUATION = "evaluation"


class GroupId(NamedTuple):
    """The samples of one prompt, named by the place that it has in fixed order."""

    step: int
    position: int
    kind: Kind = Kind.TRAINING
    source: int = 0
    """The number of the held-out set that an evaluation's group belongs to."""
    draw: int = 0
    """How many flat groups have given this place up."""


class Part(NamedTuple):
    """Some samples of a group, by their numbers."""

    group: GroupId
    samples: tuple[int, ...]


class BatchId(NamedTuple):
    """One of a group's micro-batches. How a group is cut follows from its data alone."""

    group: GroupId
    number: int


class BatchSize(NamedTuple):
    """What the coordinator knows of a micro-batch."""

    tokens: int
    cost: float
    """Its arithmetic, in tokens. That is more than `tokens` by the share of attention."""
    ranks: int = 1
    """How many neighbouring ranks of a shard group compute it between them: 1, 2, 4 or more."""


Seat = tuple[BatchId, ...]
"""What one rank computes in one pass. It is empty for a rank that only lends its shard."""
Round = tuple[Seat, ...]
"""A seat for each rank of a cell. A micro-batch that is split has the seat of each of its ranks."""


@dataclass(frozen=True, slots=True)
class Switched:
    rank: int
    seconds: float


@dataclass(frozen=True, slots=True)
class Generated:
    """These samples have left a rank's batch. `seconds` were spent since the last such event."""

    rank: int
    seconds: float
    ended: tuple[Part, ...] = ()
    paused: tuple[Part, ...] = ()
    """Samples that wait for tools. They hold no rank, and are Resumed later."""
    preempted: tuple[Part, ...] = ()
    reread_s: float = 0.0
    """How long another rank would take to read the samples that are still in the batch."""


@dataclass(frozen=True, slots=True)
class Resumed:
    """Tools have answered. Any rank can generate the next turn of this part, which may be empty."""

    part: Part
    ended: int = 0
    """Samples that had no room for their result."""


@dataclass(frozen=True, slots=True)
class Crowded:
    """A sample waits for a session that others hold, perhaps those of a later step."""


@dataclass(frozen=True, slots=True)
class Rewarded:
    """A group's reward functions have run. It is Scored once the frozen models have too."""

    group: GroupId


@dataclass(frozen=True, slots=True)
class Scored:
    """A group is in the buffer. It has no `batches` when it has no gradient to give."""

    group: GroupId
    divisor: int
    batches: tuple[BatchSize, ...]
    is_flat: bool = False
    rewards: tuple[float, ...] = ()

    @property
    def cost(self) -> float:
        return sum(size.cost for size in self.batches)


@dataclass(frozen=True, slots=True)
class Trained:
    """A cell has finished its oldest `Train`. `rank` is the number of its first engine."""

    rank: int
    seconds: float


@dataclass(frozen=True, slots=True)
class Tick:
    """Only time has passed. It is due at the coordinator's `wake_at`."""


@dataclass(frozen=True, slots=True)
class Generate:
    """Add these samples to the batch. In fixed order, a busy rank never gets another version."""

    parts: tuple[Part, ...]
    version: int
    reason: str = ""
    """Why the rank changes role for this work, if it does."""


@dataclass(frozen=True, slots=True)
class Train:
    """Add these micro-batches' gradients to the next update's sum. A sampler is first preempted.

    Each engine of a cell gets the same command. Of a held-out micro-batch only the loss is wanted.
    """

    rounds: tuple[Round, ...]
    version: int
    reason: str = ""
    interim: int | None = None
    """Set after the step's first update: train on what the update of this number has left."""
    reward_std: float = 0.0
    """The standard deviation of the whole step's rewards, where the advantage needs it."""


@dataclass(frozen=True, slots=True)
class Score:
    """Run the frozen models over this group, in whatever role."""

    group: GroupId


@dataclass(frozen=True, slots=True)
class Update:
    """Step the optimizer. Every rank gets this, and carries it out before later commands."""

    step: int
    number: int
    """How many updates came before this one."""
    version: int | None
    """The version that a step's last update publishes. The others leave interim weights."""
    divisor: int
    """What the summed loss is divided by: the total of the groups' divisors."""
    trainers: tuple[int, ...]
    samplers: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Read:
    """Tells the `HUB` to begin these groups, which need no engine. Each is Scored in its time."""

    groups: tuple[GroupId, ...]


@dataclass(frozen=True, slots=True)
class Close:
    """Tells the `HUB`, and no rank, which groups made up a step, and in what order."""

    step: int
    groups: tuple[GroupId, ...]
    dropped: tuple[GroupId, ...] = ()


@dataclass(frozen=True, slots=True)
class Stop:
    is_early: bool = False
    """Whether a signal has asked for it, and work is left."""


Event = Switched | Generated | Resumed | Crowded | Rewarded | Scored | Trained | Tick
Command = Generate | Train | Score | Update | Read | Close | Stop
