"""What each key says about itself, beside its definition: where it counts, and on a resume.

A key is written as `name: Annotated[type, Rule(...)]`. It may also have a `Need` or a
`FormerDefault`, or be `PRIVATE`. preflight/settings.py is the one check that reads these, and
docs/keys.py prints them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any


class Scope(Enum):
    """The modes in which a key counts. All count in a plain run, a branch and a resume."""

    JOB = "job"
    """The key counts in every mode."""
    TRAINING = "training"
    """The key also counts in a replay."""
    HELD_OUT = "held-out"
    """The key also counts in an evaluation. A replay has no held-out sets."""
    SAMPLING = "sampling"
    """The key also counts in an evaluation. A replay may only repeat its source's value."""
    TRAINING_SAMPLES = "training samples"
    """The key does not count in an evaluation. A replay may only repeat its source's value."""

    @property
    def counts_in_evaluation(self) -> bool:
        return self in (Scope.JOB, Scope.HELD_OUT, Scope.SAMPLING)

    @property
    def counts_in_replay(self) -> bool:
        return self in (Scope.JOB, Scope.TRAINING)


class OnResume(Enum):
    """Whether a resume may change a key."""

    FIXED = "fixed"
    FREE = "free"
    ROUNDING = "fixed if reproducible"
    BY_EFFECT = "by its effect"
    """The key may change if what follows from it does not. preflight/resume.py checks that."""


@dataclass(frozen=True)
class Rule:
    """Says in which modes a key counts, and whether a resume may change it."""

    scope: Scope
    on_resume: OnResume
    describes_samples: bool = False
    """Whether training reads the key as a fact about the samples, so that a replay needs it too."""


@dataclass(frozen=True)
class Need:
    """What else must be set, for a key to have any effect."""

    text: str
    switches: tuple[str, ...]
    """The keys that decide whether the need is met."""
    is_met: Callable[[Any], object]
    """A test of a set's view of the config, or of the reward that the key belongs to."""


@dataclass(frozen=True)
class FormerDefault:
    """Marks a key whose default has changed, so that older runs keep theirs. See defaults.py."""

    value: Any
    """The default before the first change. For a new key, the value that acts as before it came."""


PRIVATE = "private"
"""Marks a key that takes free values, any of which may be a secret. See private.py."""

JOB = Rule(Scope.JOB, OnResume.FREE)
MODEL = Rule(Scope.JOB, OnResume.FIXED)
LEARNING = Rule(Scope.TRAINING, OnResume.FIXED)
TRAINING_JOB = Rule(Scope.TRAINING, OnResume.FREE)
SAMPLES = Rule(Scope.SAMPLING, OnResume.FIXED)
SAMPLER = Rule(Scope.SAMPLING, OnResume.FREE)
TRAINING_SAMPLES = Rule(Scope.TRAINING_SAMPLES, OnResume.FIXED)
HELD_OUT = Rule(Scope.HELD_OUT, OnResume.FREE)
