"""What a worker asks of a training backend."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch

from rankshift.models.weights import Weights
from rankshift.schedule.messages import Team
from rankshift.storage.trajectories import Group


@dataclass
class Totals:
    """A step's sums, kept apart by micro-batch so that they add up the same in any order."""

    losses: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    """Summed distances between the sampler's and the trainer's log-probabilities."""
    largest_gap: float = 0.0
    tokens: int = 0

    @classmethod
    def merge(cls, parts: Iterable["Totals"]) -> "Totals":
        merged = cls()
        for part in parts:
            merged.losses += part.losses
            merged.gaps += part.gaps
            merged.largest_gap = max(merged.largest_gap, part.largest_gap)
            merged.tokens += part.tokens
        return merged

    def metrics(self, completion_tokens: int) -> dict[str, float | None]:
        return {
            "loss": math.fsum(self.losses) / completion_tokens,
            "sampling/sampling_logp_difference/mean": (
                math.fsum(self.gaps) / self.tokens if self.tokens else None
            ),
            "sampling/sampling_logp_difference/max": self.largest_gap if self.tokens else None,
        }


class Trainer(Protocol):
    """Turns groups into a sum of gradients. It holds no optimizer state and never divides."""

    @property
    def gradient_scale(self) -> float:
        """What `gradient` is multiplied by."""

    @property
    def device_weights(self) -> torch.Tensor | None:
        """Its own flat copy of the weights on the device, if an update can write there."""

    def prefetch(self, weights: Weights, missing: Sequence[slice]) -> None:
        """Complete the version of which an update has written the rest to `device_weights`."""

    def load(self, weights: Weights, team: Team | None = None) -> None:
        """Wake if asleep, and train on these weights. A team's members all call it at once."""

    def accumulate(self, groups: Sequence[Group]) -> None:
        """Add these groups' gradient to the sum."""

    def gradient(self, span: slice) -> torch.Tensor:
        """This rank's share of the sum over a slice of the flat weights: zero where it has none."""

    def finish_step(self) -> Totals:
        """Drop the sum, and return what was counted beside it."""

    def sleep(self) -> None:
        """Give up device memory. A sum in progress waits in host memory."""
