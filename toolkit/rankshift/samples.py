"""A sample and its group: what rollout makes, and training reads."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress, groupby
from typing import Any, TypeVar

T = TypeVar("T")
TOOL_MASK = "tool_mask"
"""The column with 1 for each token that was sampled, and 0 for each of a tool's output."""
TOKEN_VERSIONS = "token_versions"
"""The column with the version that sampled each token. Without it, that is the group's."""
EXPERTS = "experts"
"""The column with the experts that predicted each token, as models/routing.py packs them."""
TEACHER_LOGPROBS = "teacher_logprobs"
"""The column with a teacher's log-probability of each sampled token, and 0 for any other."""


@dataclass
class Sample:
    ids: list[int]
    logprobs: list[float]
    ended: bool = False
    """Whether it closed with an EOS token. Otherwise it was cut off."""
    text: str = ""
    reward: float | None = None
    columns: dict[str, list[Any]] = field(default_factory=dict)
    """Further values for each token, by name. storage/trajectories.py gives each its type."""

    scores: dict[str, float | None] = field(default_factory=dict)
    """Each reward's own, without its weight."""
    lost: str | None = None
    """Why it could not be scored. Its `reward` is then the lowest of its group."""
    turns: list[tuple[bool, str]] = field(default_factory=list)
    """For people: the text of each of its `stretches`."""

    def stretches(self) -> Iterator[tuple[bool, list[int]]]:
        """With tools: its ids, cut where they change between the model's own and others."""
        pairs = zip(self.columns.get(TOOL_MASK, ()), self.ids, strict=False)
        for is_own, stretch in groupby(pairs, key=lambda pair: pair[0]):
            yield bool(is_own), [token for _, token in stretch]

    @property
    def tool_mask(self) -> list[int]:
        """1 for each token that was sampled, and 0 for any other."""
        return self.columns.get(TOOL_MASK) or [1] * len(self.ids)

    @property
    def sampled_tokens(self) -> int:
        return sum(self.columns[TOOL_MASK]) if TOOL_MASK in self.columns else len(self.ids)

    @property
    def experts(self) -> list[bytes]:
        return self.columns.get(EXPERTS) or [b""] * len(self.ids)

    def extend(self, ids: list[int], logprobs: list[float], values: dict[str, Any]) -> None:
        """Add tokens that share one value in each column."""
        self.ids, self.logprobs = self.ids + ids, self.logprobs + logprobs
        for name, column in self.columns.items():
            column += [values[name]] * len(ids)

    def go_on_with(self, more: "Sample") -> None:
        """Add what an engine has sampled since."""
        if EXPERTS in more.columns:
            self.columns.setdefault(EXPERTS, [b""] * len(self.ids))
        self.ids, self.logprobs = self.ids + more.ids, self.logprobs + more.logprobs
        self.ended = more.ended
        for name, column in self.columns.items() if more.ids else ():
            column += [1] * len(more.ids) if name == TOOL_MASK else more.columns[name]

    def own(self, values: Iterable[T]) -> list[T]:
        """Of a value for each token, those of the sampled tokens."""
        mask = self.columns.get(TOOL_MASK)
        return list(values if mask is None else compress(values, mask))


@dataclass
class Group:
    step: int
    position: int
    row: int
    version: int
    """The oldest that has sampled one of its tokens."""
    prompt_ids: list[int]
    samples: list[Sample]
    prompt: str | None = None
    """As the model reads it."""
    step_reward_std: float = 0.0
    """Known only to its trainer."""

    def versions_of(self, sample: Sample) -> list[int]:
        return sample.columns.get(TOKEN_VERSIONS) or [self.version] * len(sample.ids)
