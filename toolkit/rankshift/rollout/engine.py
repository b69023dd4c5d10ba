"""What a worker asks of a rollout engine."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from rankshift.models.weights import Weights
from rankshift.samples import Sample

Key = tuple[Any, ...]
"""Names a request: its GroupId, and in the turns after the first a sample's number."""


@dataclass(frozen=True)
class Request:
    """One group to generate: a sample for each seed."""

    group: Key
    prompt_ids: list[int]
    seeds: list[int]
    max_new_tokens: int


def sample_seeds(run_seed: int, place: tuple[int, ...], samples: int) -> list[int]:
    """Each sample's seed. It follows from the sample's place in the run, never from a rank."""
    state = np.random.SeedSequence(run_seed, spawn_key=place).generate_state(samples, np.uint64)
    return (state >> np.uint64(1)).tolist()


class Progress(NamedTuple):
    """What one step of an engine did."""

    finished: dict[Key, list[Sample]]
    """The groups whose last sample has ended."""
    prompt_tokens: int
    decode_steps: int
    decode_rows: int
    """Summed over those steps."""


class RolloutEngine(Protocol):
    """Lives as long as its rank, and is driven a step at a time, so that updates fit in between."""

    @property
    def is_busy(self) -> bool:
        """Whether a request is unfinished."""

    def load(self, weights: Weights) -> None:
        """Wake if asleep, take these weights, and check them. Called only when it is not busy."""

    def add(self, request: Request) -> None:
        """Let a group join the batch."""

    def step(self) -> Progress:
        """Do a short piece of work."""

    def sleep(self) -> None:
        """Give up device memory. Called only when it is not busy."""

    def fingerprint(self) -> int:
        """A checksum of the weights that it really holds."""

    def close(self) -> None: ...
