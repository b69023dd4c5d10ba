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
    """In every mode."""
    TRAINING = "training"
    """Also in a replay."""
    HELD_OUT = "held-out"
    """Also in an evaluation. A replay has no held-out sets."""
    SAMPLING = "sampling"
    """Also in an evaluation. A replay may only repeat the value of the run that it replays."""
    TRAINING_SAMPLES = "training samples"
    """In a replay as SAMPLING, and not in an evaluation."""

    @property
    def counts_in_evaluation(self) -> bool:
        return self in (Scope.JOB, Scope.HELD_OUT, Scope.SAMPLING)

    @property
    def counts_in_replay(self) -> bool:
        return self in (Scope.JOB, Scope.TRAINING)


class OnResume(Enum):
    FIXED = "fixed"
    FREE = "free"
    ROUNDING = "fixed if reproducible"
    BY_EFFECT = "by its effect"
    """It may change as long as what follows from it does not. preflight/resume.py checks that."""


@dataclass(frozen=True)
class Rule:
    scope: Scope
    on_resume: OnResume
    describes_samples: bool = False
    """Training reads it as a fact about the samples. So a replay cannot leave it out either."""


@dataclass(frozen=True)
class Need:
    """What else must be set, for a key to have any effect."""

    text: str
    switches: tuple[str, ...]
    """The keys that decide it."""
    is_met: Callable[[Any], object]
    """It gets the config. For a key of a reward or of an evaluation set, it gets that entry."""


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
