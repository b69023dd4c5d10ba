"""What a trainer counts beside its gradient, for the metrics."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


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
