"""How much better each sample did than its group."""

import math
from collections.abc import Sequence
from contextlib import suppress

from rankshift.errors import JobError
from rankshift.storage.code import Code
from rankshift.usercode.functions import blamed_on, find


def mean_and_std(values: Sequence[float]) -> tuple[float, float]:
    """Return the mean, and the deviation with Bessel's correction. That of one value is 0."""
    mean = math.fsum(values) / len(values)
    squares = math.fsum((value - mean) ** 2 for value in values)
    return mean, math.sqrt(squares / max(1, len(values) - 1))


def has_variance(rewards: Sequence[float | None]) -> bool:
    return len(set(rewards) - {None}) > 1


class Advantage:
    """Computes a group's advantages, by a built-in rule or by a function of the user's."""

    def __init__(self, name: str, code: Code) -> None:
        self._name = name
        self._own = find(name, code, "train.advantage").call if ":" in name else None

    def of(self, rewards: Sequence[float | None], step_std: float = 0.0) -> list[float]:
        """Return each sample's advantage. An unscored one gets 0, and is not in the baseline."""
        scored = [float(reward) for reward in rewards if reward is not None]
        if self._own and scored:
            advantages = iter(self._ask(scored))
        else:
            advantages = iter(self._built_in(scored, step_std))
        return [0.0 if reward is None else next(advantages) for reward in rewards]

    def _built_in(self, rewards: list[float], step_std: float) -> list[float]:
        if not has_variance(rewards):
            return [0.0] * len(rewards)
        mean, std = mean_and_std(rewards)
        # A reward less the mean of the n - 1 others is n / (n - 1) times its distance from all n.
        scales = {
            "normalized": std + 1e-4,
            "centered": 1,
            "leave_one_out": 1 - 1 / len(rewards),
            "batch_normalized": step_std + 1e-4,
        }
        return [(reward - mean) / scales[self._name] for reward in rewards]

    def _ask(self, rewards: list[float]) -> list[float]:
        assert self._own
        with blamed_on(f"the advantage {self._name}"):
            found = self._own(rewards.copy())
        with suppress(TypeError, ValueError):
            if len(found) == len(rewards) and all(map(math.isfinite, found)):
                return list(map(float, found))
        raise JobError(
            f"the advantage {self._name} must return a finite number for each reward. For "
            f"{rewards!r:.100} it returned {' '.join(repr(found).split()):.100}."
        )
