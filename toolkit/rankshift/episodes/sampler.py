"""What an episode is, and what it can ask of the engines."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from rankshift.chat.format import ChatFormat
from rankshift.samples.image import Images
from rankshift.samples.sample import Sample
from rankshift.samples.sequence import TokenSequence
from rankshift.samples.task import SamplingParams, Task
from rankshift.schedule.messages import GroupId


class Sampler(Protocol):
    @property
    def format(self) -> ChatFormat:
        """That of the model from which it samples."""

    async def generate(
        self, context: TokenSequence, params: SamplingParams, seed: int
    ) -> TokenSequence:
        """Sample one turn after this context, on any rank. Returns the turn alone."""


Episode = Callable[[Task, Sampler, int], Awaitable[Sample]]
"""Makes one sample of a task, from the sample's seed. It stays on the rank where it began."""


@dataclass
class TurnRequest:
    """One call of `generate`. It can move from rank to rank, and carries all its tokens."""

    group: GroupId
    number: int
    """Of its sample in the group."""
    home: int
    """The rank on which its episode waits."""
    context_ids: np.ndarray
    params: SamplingParams
    seed: Any
    """A number or, once an engine has given the turn up, what that needs to go on with it."""
    is_first: bool
    is_last: bool
    """Whether the sample is known to end with this turn."""
    images: Images = ()
    sampled: list[TokenSequence] = field(default_factory=list)
    """What each engine that has had it so far has sampled."""
    preempted_tokens: list[int] = field(default_factory=list)
    """For the metrics: what had to be read again each time that it changed rank."""

    @property
    def sampled_tokens(self) -> int:
        return sum(map(len, self.sampled))


@dataclass(frozen=True)
class TurnResult:
    group: GroupId
    number: int
    turn: TokenSequence
    preempted_tokens: list[int]
