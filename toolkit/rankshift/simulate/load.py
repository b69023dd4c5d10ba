"""Makes up a run's groups from the mean length of its answers, and their spread."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from rankshift.simulate.scenario import GroupShape, Steps

USUAL_SPREAD = 0.8
"""The median of three published loads: maths has 0.92, code 0.80, and thinking 0.44."""


@dataclass(frozen=True)
class Load:
    """Answers of log-normal length, cut at a limit. Half of the variance lies within groups."""

    prompt_tokens: int
    answer_tokens: float
    """The mean, after the cut."""
    spread: float
    """The standard deviation of a length's logarithm, before the cut."""
    limit: int

    @property
    def context_tokens(self) -> float:
        """The mean length of a row in a decoding batch, where long answers stay the longest."""
        lengths = self.lengths(np.random.default_rng(0), 256, 8, 2048)
        return self.prompt_tokens + float(np.square(lengths).sum() / lengths.sum()) / 2

    def longest_of(self, samples: int) -> int:
        """The usual length of the longest among so many answers."""
        return int(self.lengths(np.random.default_rng(0), min(samples, 2**14), 1, samples).max())

    def steps(self, count: int, groups: int, samples: int, tail_of: int) -> Steps:
        """Draw steps. Each has the right mean, and the longest answer of `tail_of` samples."""
        rng = np.random.default_rng(0)
        steps = []
        for _ in range(count):
            lengths = self.lengths(rng, groups, samples, tail_of).tolist()
            steps.append([GroupShape(self.prompt_tokens, each, True, 0.0) for each in lengths])
        return steps

    def lengths(
        self, rng: np.random.Generator, groups: int, samples: int, tail_of: int
    ) -> np.ndarray:
        """Draw one step's lengths, with a row for each group."""
        normal = (rng.normal(size=(groups, 1)) + rng.normal(size=(groups, samples))) / math.sqrt(2)
        # The longest answer may set a step's time, so a few steps must not leave it to chance.
        usual_most = NormalDist().inv_cdf(0.5 ** (1 / tail_of))
        normal.flat[normal.argmax()] = usual_most
        relative = np.exp(self.spread * np.minimum(normal, usual_most))
        low = 1 / relative.max()
        high = self.limit / relative.min()
        while high > 1.0001 * low:
            middle = math.sqrt(low * high)
            if np.clip(middle * relative, 1, self.limit).mean() < self.answer_tokens:
                low = middle
            else:
                high = middle
        return np.clip(high * relative, 1, self.limit).round().astype(int)
