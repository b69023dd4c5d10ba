"""What a worker asks of a rollout engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from rankshift.config.learning import RolloutConfig
from rankshift.models.weights import Weights
from rankshift.samples.image import Images
from rankshift.samples.sequence import EXPERTS, VERSION, TokenSequence
from rankshift.samples.task import SamplingParams

Key = tuple[Any, ...]
"""Names a request: its GroupId, and then its samples' numbers."""
RequestSlot = tuple[Key, int]
"""One of a request's samples, by its place there."""
Seed = Any
"""A number, or what the same kind of engine has given up with a completion."""
Decode = Callable[[list[int]], str]
# For stop texts. The device would wait while the host decodes every row at every step.
_TOKENS_BETWEEN_LOOKS = 8


def default_params(config: RolloutConfig) -> SamplingParams:
    return SamplingParams(config.temperature, config.top_p or 1.0, config.top_k or 0)


@dataclass(frozen=True)
class Request:
    """Asks for one sample for each seed, all from one prompt."""

    key: Key
    prompt_ids: list[int]
    seeds: Sequence[Seed]
    max_new_tokens: int
    params: SamplingParams | None = None
    """How to sample. None means as the engine's config says."""
    stop: tuple[str, ...] = ()
    images: Images = ()
    """Those whose placeholders the prompt has, in order."""

    def is_past_a_stop(self, ids: Sequence[int], decode: Decode | None) -> bool:
        """Whether a sample has just written a stop text. Ask after each token."""
        if not (self.stop and decode) or len(ids) % _TOKENS_BETWEEN_LOOKS:
            return False
        # A character has up to four bytes, and a token at least one.
        window = _TOKENS_BETWEEN_LOOKS + 4 * max(map(len, self.stop))
        text = decode(list(ids[-window:]))
        return any(stop in text for stop in self.stop)


@dataclass
class Completion:
    """What an engine has sampled for one of a request's seeds."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    experts: list[bytes] = field(default_factory=list)
    """Each token's experts, if the routing is replayed."""
    ended: bool = False
    """Whether its last token is a stop token."""

    def as_sequence(self) -> TokenSequence:
        sequence = TokenSequence.sampled(self.ids, self.logprobs, self.ended)
        sequence.tokens[VERSION] = np.array(self.versions, np.int32)
        if self.experts:
            sequence.tokens[EXPERTS] = np.array(self.experts, "S")
        return sequence


class Work(NamedTuple):
    prompt_tokens: int = 0
    decode_steps: int = 0
    decode_rows: int = 0
    context_tokens: int = 0
    """Like `decode_rows`, this is summed over the decode steps."""


class Progress(NamedTuple):
    """What one step of an engine did."""

    finished: dict[RequestSlot, Completion]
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
        """Let the request's samples join the batch."""

    def step(self) -> Progress:
        """Do a short piece of work."""

    def take_back(self) -> dict[RequestSlot, tuple[Completion, Seed]]:
        """Preempt every unfinished sample, and return it with the seed to go on from."""

    def sleep(self) -> None:
        """Give up device memory. Called only when it is not busy."""

    def fingerprint(self) -> int:
        """Return a checksum of the weights that the engine really holds."""

    def close(self) -> None: ...
