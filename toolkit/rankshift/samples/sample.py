"""What an episode returns."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from rankshift.samples.image import Images
from rankshift.samples.sequence import TokenSequence
from rankshift.samples.task import Message, Prompt
from rankshift.samples.turn import Turn


@dataclass
class Transcript:
    """A sample as its scorers read it. It is not stored."""

    prompt: Prompt
    completion: TokenSequence
    """All that came after the prompt, in the order in which it was said."""
    said: list[Turn]
    """The model's turns."""
    messages: list[Message]
    """Those turns, with what answered them."""
    snapshot: Any = None
    """What is left of its environment, for a reward that asks for that."""


@dataclass
class Sample:
    sequences: list[TokenSequence]
    """One for each context in which it has sampled. They share its reward and its advantage."""
    ended: bool = False
    """Whether it came to its end. Otherwise it was cut off."""
    text: str = ""
    reward: float | None = None
    scores: dict[str, float | None] = field(default_factory=dict)
    """Each reward's own, without its weight."""
    lost: str | None = None
    """Why it could not be scored. Its `reward` is then the lowest of its group."""
    turns: list[tuple[bool, str]] = field(default_factory=list)
    """For people: each stretch of each sequence, with whether the model has written it."""
    transcript: Transcript | None = None
    images: Images = ()
    """Those of its prompt, where it is replayed, and so has a task without a row."""
    counts: Counter[str] = field(default_factory=Counter)
    """For the metrics. They are not stored."""

    @property
    def trained_tokens(self) -> int:
        return sum(sequence.trained_tokens for sequence in self.sequences)

    def turns_by_sequence(self) -> list[list[tuple[bool, str]]]:
        turns = iter(self.turns)
        earlier = [list(islice(turns, len(list(each.stretches())))) for each in self.sequences[:-1]]
        return [*earlier, list(turns)]

    def add_score(self, name: str, score: float | None, weight: float = 1.0) -> None:
        """Add one term to the reward. A score of None is skipped, as in TRL."""
        self.scores[name] = score
        if score is not None:
            self.reward = (self.reward or 0.0) + weight * score

    def lose(self, cause: str) -> None:
        """Note that it has failed. The first cause counts."""
        self.lost = self.lost or cause
