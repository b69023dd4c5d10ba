"""One metric over a run's steps, and the little statistics that findings and charts need."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

Line = dict[str, Any]


@dataclass(frozen=True)
class Series:
    steps: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, lines: Iterable[Line], key: str) -> "Series":
        """Leaves out the steps at which the metric has no finite value."""
        points = [(line.get("step", number), line.get(key)) for number, line in enumerate(lines)]
        known = [point for point in points if point[1] is not None and math.isfinite(point[1])]
        table = np.array(known, float).reshape(-1, 2)
        return cls(table[:, 0].astype(int), table[:, 1])

    def __len__(self) -> int:
        return len(self.values)

    def __neg__(self) -> "Series":
        return Series(self.steps, -self.values)

    def first(self, count: int) -> float:
        return float(self.values[:count].mean())

    def last(self, count: int) -> float:
        return float(self.values[-count:].mean())

    def around(self, step: int, count: int) -> float:
        """The mean of the `count` values that lie nearest to this step."""
        nearest = np.argsort(abs(self.steps - step), kind="stable")[:count]
        return float(self.values[nearest].mean())

    def moving_mean(self, count: int) -> np.ndarray:
        return np.convolve(self.values, np.ones(count) / count, "valid")

    def noise(self, count: int) -> float:
        """The standard error of a mean of `count` steps, from how much neighbours differ."""
        if len(self) < 2:
            return 0.0
        return math.sqrt(np.mean(np.diff(self.values) ** 2) / 2 / count)

    def above_since(self, level: float) -> int:
        """The place from which on it lies above `level`. A stray step on either side is outvoted.

        That is where the sum of all later differences from `level` is largest.
        """
        sums = np.cumsum((self.values - level)[::-1])
        return len(self) - 1 - int(sums.argmax())


def blocks(values: np.ndarray, size: int) -> list[np.ndarray]:
    """Cut an array into pieces of this many entries. The last may be shorter."""
    return [values[start : start + size] for start in range(0, len(values), size)]
