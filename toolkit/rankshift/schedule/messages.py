"""The coordinator's vocabulary: events come in from ranks, and commands go out to them.

A step is a batch of samples, an update is a step of the optimizer, and a version is a published
set of weights. Each has its own count, and no rank works out one from another.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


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
    """The samples of one prompt, named by its place among its step's groups of that kind."""

    step: int
    position: int
    kind: Kind = Kind.TRAINING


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
    """These groups' turns have ended. `seconds` were spent since the last such event."""

    rank: int
    groups: tuple[GroupId, ...]
    seconds: float
    paused: tuple[GroupId, ...] = ()
    """Those that now wait for tools. They hold no rank, and are Resumed or Scored later."""


@dataclass(frozen=True, slots=True)
class Resumed:
    """A paused group has its tools' results, and any rank can generate its next turn."""

    group: GroupId


@dataclass(frozen=True, slots=True)
class Scored:
    """A group is in the buffer. `train_tokens` is 0 when it has no gradient to give."""

    group: GroupId
    divisor: int
    train_tokens: int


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
    """Add these groups to the batch. A rank with work in hand never gets another version."""

    groups: tuple[GroupId, ...]
    version: int
    reason: str = ""
    """Why the rank changes role for this work, if it does."""


@dataclass(frozen=True, slots=True)
class Train:
    """Add these groups' gradient, at this version, to the next update's sum."""

    groups: tuple[GroupId, ...]
    version: int
    reason: str = ""
    team: Team | None = None


@dataclass(frozen=True, slots=True)
class Disband:
    """End the team's process group. All its members get this at once, also those that stay."""


@dataclass(frozen=True, slots=True)
class Update:
    """Every rank gets this, and carries it out before later commands."""

    step: int
    number: int
    """The updates that came before it."""
    version: int
    """The one that it publishes."""
    divisor: int
    """What the summed loss is divided by: the total of the groups' own."""
    trainers: tuple[int, ...]
    samplers: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Stop:
    is_early: bool = False
    """Whether a signal has asked for it, and work is left."""


Event = Switched | Generated | Resumed | Scored | Trained | Tick
Command = Generate | Train | Disband | Update | Stop
