"""What a worker asks of a training backend."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from rankshift.models.module import Model
from rankshift.models.weights import Weights
from rankshift.samples.group import Group
from rankshift.schedule.messages import Team


@dataclass
class Totals:
    """A step's sums, kept apart by micro-batch so that they add up the same in any order."""

    sums: dict[str, list[float]] = field(default_factory=dict)
    """The terms of `loss`, of `gap` (sampler against trainer log-probabilities) and of metrics."""
    largest_gap: float = 0.0
    tokens: int = 0
    loads: Any = None
    """For a model with experts, an array of how many tokens each expert of each layer got."""

    @classmethod
    def merge(cls, parts: Iterable["Totals"]) -> "Totals":
        merged = cls()
        for part in parts:
            for name, values in part.sums.items():
                merged.sums.setdefault(name, []).extend(values)
            merged.largest_gap = max(merged.largest_gap, part.largest_gap)
            merged.tokens += part.tokens
            if part.loads is not None:
                merged.loads = part.loads + (0 if merged.loads is None else merged.loads)
        return merged

    def total(self, name: str) -> float:
        values = self.sums.get(name, [])
        return math.fsum(values) if all(map(math.isfinite, values)) else math.nan

    def metrics(self, divisor: int) -> dict[str, float | None]:
        """Return the step's metrics. All but the loss are means over the trained tokens."""

        def mean(name: str) -> float:
            return self.total(name) / max(1, self.tokens)

        low = mean("clip_ratio/low_mean")
        high = mean("clip_ratio/high_mean")
        experts: dict[str, float | None] = {}
        loads = self.loads
        if loads is not None:
            experts["experts/max_load"] = float((loads.max(axis=1) / loads.mean(axis=1)).mean())
            experts["experts/idle_share"] = float((loads == 0).mean())
        return {
            **experts,
            "loss": self.total("loss") / divisor,
            **{name: mean(name) for name in ("kl", "policy_entropy") if name in self.sums},
            "clip_ratio/low_mean": low,
            "clip_ratio/high_mean": high,
            "clip_ratio/region_mean": low + high,
            "sampling/sampling_logp_difference/mean": mean("gap") if self.tokens else None,
            "sampling/sampling_logp_difference/max": self.largest_gap if self.tokens else None,
        }


class Trainer(Protocol):
    """Turns groups into a sum of gradients. It holds no optimizer state and never divides."""

    @property
    def gradient_scale(self) -> float:
        """The factor by which `gradient` is too large."""

    @property
    def is_non_finite(self) -> bool:
        """Whether it has met a gradient that is not finite, and that `gradient` cannot show."""

    @property
    def model_with_device_copy(self) -> Model | None:
        """The model with its own flat weights on the device, if an update can write there."""

    def load(self, weights: Weights, team: Team | None = None) -> None:
        """Wake if asleep, and train on these weights. A team's members all call it at once."""

    def accumulate(self, groups: Sequence[Group], first: Weights | None = None) -> None:
        """Add these groups' gradient to the sum.

        `first` are the weights that the step began with, if the loss needs them.
        """

    def gradient(self, span: slice) -> torch.Tensor:
        """Return this rank's sum over a span of the weights, or its `shards` of that, joined."""

    def finish_step(self) -> Totals:
        """Drop the sum, and return what was counted beside it."""

    def disband(self, members: tuple[int, ...]) -> None:
        """Let go of this team's process group, which is about to end."""

    def sleep(self) -> None:
        """Give up device memory. A sum in progress waits in host memory."""
