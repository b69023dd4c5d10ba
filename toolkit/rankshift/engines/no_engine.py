"""Stands in for the rollout engine where nothing is sampled, so that no rank holds one."""

from rankshift.models.weights import Weights


class NoEngine:
    """The part of `RolloutEngine` that a rank uses when it is never told to generate."""

    is_busy = False
    cache_tokens = None

    def load(self, weights: Weights) -> None:
        pass

    def sleep(self) -> None:
        pass

    def close(self) -> None:
        pass
