"""How many prompts of each training set a step has. It follows from the weights and the step.

Rounding each set's running total would keep it near its share of the whole run. But with three
sets or more, a stretch of steps could then be off by nearly two prompts. So each prompt goes to
the set that is furthest behind, among those that the stretches of `WINDOW` steps allow.
"""

import math
import threading
from collections.abc import Mapping

from rankshift.config.inputs import Weight, weight_at

WINDOW = 10
"""Over any so many steps, each set's count is its exact share, rounded up or down."""


class Mixture:
    """Deals each step's places to the sets. Safe to call from several threads."""

    def __init__(self, weights: Mapping[str, Weight], prompts_per_step: int) -> None:
        # The order in which a file lists the sets must not settle a tie.
        self._weights = dict(sorted(weights.items()))
        self._prompts = prompts_per_step
        self._dealt = {name: [0] for name in weights}
        """For each set and step, how many of its prompts the steps before have."""
        self._owed = {name: [0.0] for name in weights}
        """The same, if prompts could be divided. It runs a window ahead."""
        self._steps = 0
        self._lock = threading.Lock()
        for step in range(WINDOW - 1):
            self._owe(step)

    def shares(self, step: int) -> dict[str, float]:
        """Return each set's part of the sum of the weights at this step."""
        weights = {name: weight_at(weight, step) for name, weight in self._weights.items()}
        total = math.fsum(weights.values())
        return {name: weight / total for name, weight in weights.items()}

    def before(self, step: int) -> dict[str, int]:
        """Count the prompts of each set in the steps before this one."""
        with self._lock:
            while self._steps < step:
                self._deal(self._steps)
                self._steps += 1
        return {name: dealt[step] for name, dealt in self._dealt.items()}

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

    def _owe(self, step: int) -> None:
        for name, share in self.shares(step).items():
            self._owed[name].append(self._owed[name][step] + self._prompts * share)

    def _deal(self, step: int) -> None:
        self._owe(step + WINDOW - 1)
        shares = {name: share for name, share in self.shares(step).items() if share}
        bounds = {name: self._bounds(name, step) for name in shares}
        totals = {name: dealt[step] for name, dealt in self._dealt.items()}
        # Only the last few prompts of a step are in doubt.
        for name, share in shares.items():
            totals[name] += max(0, int(self._prompts * share) - 1)

        def claim(name: str) -> tuple[bool, bool, float]:
            least, most = bounds[name]
            behind = self._owed[name][step + 1] - totals[name]
            return totals[name] < most, totals[name] < least, behind

        for _ in range((step + 1) * self._prompts - sum(totals.values())):
            totals[max(shares, key=claim)] += 1
        for name, total in totals.items():
            self._dealt[name].append(total)

    def _bounds(self, name: str, step: int) -> tuple[int, int]:
        """Return the least and the most that a set may have in all, after this step."""
        owed = self._owed[name]
        exact = []
        due_now = []
        # Each window that holds this step asks for an exact total at its end.
        for end in range(step + 1, step + WINDOW + 1):
            start = max(0, end - WINDOW)
            exact.append(self._dealt[name][start] + round(owed[end] - owed[start], 6))
            # With no weight between here and that end, the set cannot make up for a lack.
            if owed[end] == owed[step + 1]:
                due_now.append(exact[-1])
        return math.floor(max(due_now)), math.ceil(min(exact))
