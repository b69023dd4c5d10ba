"""What a worker asks of a rollout engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from rankshift.config.learning import RolloutConfig
from rankshift.models.weights import Weights
from rankshift.samples import Sample

Key = tuple[Any, ...]
"""Names a request: its GroupId, and then its samples' numbers."""
RequestSlot = tuple[Key, int]
"""One of a request's samples, by its place there."""
Seed = Any
"""A number, or what the same kind of engine has handed back with a sample."""


class SamplingParams(NamedTuple):
    """How tokens are drawn. Their log-probabilities are those from before top-p and top-k."""

    temperature: float
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0

    @classmethod
    def of(cls, config: RolloutConfig) -> "SamplingParams":
        return cls(config.temperature, config.top_p or 1.0, config.top_k or 0)

    @property
    def is_truncated(self) -> bool:
        return self.top_p < 1 or self.top_k > 0


@dataclass(frozen=True)
class Request:
    """A sample for each seed, all from one prompt."""

    group: Key
    prompt_ids: list[int]
    seeds: Sequence[Seed]
    max_new_tokens: int
    params: SamplingParams | None = None
    """By default, as the engine's config says."""


def sample_seeds(run_seed: int, place: tuple[int, ...], samples: int) -> list[int]:
    """Each sample's seed. It follows from the sample's place in the run, never from a rank."""
    state = np.random.SeedSequence(run_seed, spawn_key=place).generate_state(samples, np.uint64)
    return (state >> np.uint64(1)).tolist()


class Work(NamedTuple):
    prompt_tokens: int = 0
    decode_steps: int = 0
    decode_rows: int = 0
    context_tokens: int = 0
    """This and the rows are summed over the steps."""


class Progress(NamedTuple):
    """What one step of an engine did."""

    finished: dict[RequestSlot, Sample]
    """Each has the column TOKEN_VERSIONS."""
    work: Work


class RolloutEngine(Protocol):
    """Lives as long as its rank, and is driven a step at a time, so that updates fit in between."""

    @property
    def is_busy(self) -> bool:
        """Whether a request is unfinished."""

    @property
    def cache_tokens(self) -> int | None:
        """How many tokens its cache can hold, if that is fixed."""

    def load(self, weights: Weights) -> None:
        """Wake if asleep, take these weights, and check them. Running samples keep their cache."""

    def add(self, request: Request) -> None:
        """Let these samples join the batch."""

    def step(self) -> Progress:
        """Do a short piece of work."""

    def take_back(self) -> dict[RequestSlot, tuple[Sample, Seed]]:
        """Give up every unfinished sample as it stands, with the seed to go on from."""

    def sleep(self) -> None:
        """Give up device memory. Called only when it is not busy."""

    def fingerprint(self) -> int:
        """A checksum of the weights that it really holds."""

    def close(self) -> None: ...
