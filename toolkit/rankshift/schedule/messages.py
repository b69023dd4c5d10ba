"""The coordinator's vocabulary: events come in from ranks, and commands go out to them.

A step is a batch of samples, an update is a step of the optimizer, and a version is a published
set of weights. Each has its own count, and no rank works out one from another.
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


class Team(NamedTuple):
    """Trainers that move in lockstep. The number changes whenever they must shard anew."""

    number: int
    members: tuple[int, ...]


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
    """A group is in the buffer. `train_tokens` is 0 when it has no gradient to give."""

    group: GroupId
    divisor: int
    train_tokens: int
    is_flat: bool = False
    rewards: tuple[float, ...] = ()


@dataclass(frozen=True, slots=True)
class Trained:
    rank: int
    groups: tuple[GroupId, ...]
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
    """Add these groups' gradient to the next update's sum. A sampler is first preempted."""

    groups: tuple[GroupId, ...]
    version: int
    reason: str = ""
    team: Team | None = None
    interim: int | None = None
    """Set after the step's first update: train on what the update of this number has left."""
    reward_std: float = 0.0
    """The standard deviation of the whole step's rewards, where the advantage needs it."""


@dataclass(frozen=True, slots=True)
class Score:
    """Run the frozen models over this group, in whatever role."""

    group: GroupId


@dataclass(frozen=True, slots=True)
class Disband:
    """End an earlier team's process group. All its members get this at once."""

    members: tuple[int, ...]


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
Command = Generate | Train | Score | Disband | Update | Close | Stop
