"""How many prompts of each training set a step has. It follows from the weights and the step."""

import math
import threading
from collections.abc import Mapping

from rankshift.config.inputs import Weight, weight_at

WINDOW = 10
"""Over any so many steps, each set's count is its exact share, rounded up or down."""


class Mixture:
    """Deals each step's places to the sets. Safe to call from several threads."""

    def __init__(self, weights: Mapping[str, Weight], prompts_per_step: int) -> None:
        self._weights = weights
        self._prompts = prompts_per_step
        none = [0] * len(weights)
        self._dealt = [none]
        """For each step, how many prompts of each set the steps before it have."""
        self._owed: list[list[float]] = [[0.0] * len(weights)]
        """The same, if prompts could be divided."""
        self._lock = threading.Lock()

    def shares(self, step: int) -> dict[str, float]:
        """Return each set's part of the sum of the weights at this step."""
        weights = {name: weight_at(weight, step) for name, weight in self._weights.items()}
        total = math.fsum(weights.values())
        return {name: weight / total for name, weight in weights.items()}

    def before(self, step: int) -> dict[str, int]:
        """Count the prompts of each set in the steps before this one."""
        with self._lock:
            while len(self._dealt) <= step:
                self._deal_next_step()
        return dict(zip(self._weights, self._dealt[step], strict=True))

    def places(self, step: int) -> list[tuple[str, int]]:
        """For each place of a step: its set, and how many of that set's prompts came before it.

        Each set is spread evenly over the step, so that each of its updates has a part of it.
        """
        after = self.before(step + 1)
        spread = []
        for name, first in self.before(step).items():
            count = after[name] - first
            spread += [((number + 0.5) / count, name, first + number) for number in range(count)]
        return [(name, number) for _, name, number in sorted(spread)]

    def _deal_next_step(self) -> None:
        """Give each place to the set that is furthest behind, as far as the windows allow."""
        step = len(self._dealt) - 1
        while len(self._owed) <= step + WINDOW:
            shares = self.shares(len(self._owed) - 1).values()
            pairs = zip(self._owed[-1], shares, strict=True)
            self._owed.append([owed + self._prompts * share for owed, share in pairs])
        counts = self._dealt[step].copy()
        owed = self._owed[step + 1]
        # For each set that has any weight: its totals for the windows that hold this step.
        totals = {
            index: [self._total_at(step + 1 + ahead, index) for ahead in range(WINDOW)]
            for index, share in enumerate(self.shares(step).values())
            if share
        }
        for left in range(self._prompts, 0, -1):
            chosen = max(
                self._most_urgent(totals, counts, left),
                key=lambda index: (counts[index] < min(totals[index]), owed[index] - counts[index]),
            )
            counts[chosen] += 1
        self._dealt.append(counts)

    def _most_urgent(
        self, totals: dict[int, list[float]], counts: list[int], left: int
    ) -> list[int]:
        """List the sets that lack prompts in the first window with none to spare, or else all."""
        for ahead in range(WINDOW):
            lacking = {
                index: math.floor(own[ahead]) - counts[index] for index, own in totals.items()
            }
            short = [index for index in lacking if lacking[index] > 0]
            if sum(lacking[index] for index in short) >= left + ahead * self._prompts:
                return short
        return list(totals)

    def _total_at(self, end: int, index: int) -> float:
        """The total that a set must have before step `end`, to make the window up to it exact."""
        start = max(0, end - WINDOW)
        in_window = self._owed[end][index] - self._owed[start][index]
        return self._dealt[start][index] + round(in_window, 6)
