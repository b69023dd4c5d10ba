"""Cuts a unit's groups into micro-batches, in a way that depends on the data alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rankshift.storage.trajectories import Group, Sample
from rankshift.train.advantages import advantages


@dataclass
class Piece:
    """A prompt, and some of its samples with their advantages."""

    prompt_ids: list[int]
    samples: list[Sample]
    advantages: list[float]

    @property
    def tokens(self) -> int:
        return len(self.prompt_ids) + sum(len(sample.ids) for sample in self.samples)


def train_tokens(group: Group) -> int:
    """What a group costs to train: 0 when its rewards are all equal."""
    return sum(piece.tokens for piece in _pieces(group, budget=2**62))


def micro_batches(groups: Sequence[Group], budget: int) -> list[list[Piece]]:
    batches: list[list[Piece]] = []
    for piece in (piece for group in groups for piece in _pieces(group, budget)):
        if not batches or sum(other.tokens for other in batches[-1]) + piece.tokens > budget:
            batches.append([])
        batches[-1].append(piece)
    return batches


def _pieces(group: Group, budget: int) -> Iterator[Piece]:
    """The whole group if it fits. Samples without an advantage give no gradient, so stay out."""
    # Each piece computes the prompt again, which does not pay when that is most of the piece.
    budget = max(budget, 2 * len(group.prompt_ids))
    piece = Piece(group.prompt_ids, [], [])
    rewards = [sample.reward for sample in group.samples]
    for sample, advantage in zip(group.samples, advantages(rewards), strict=True):
        if not advantage:
            continue
        if piece.samples and piece.tokens + len(sample.ids) > budget:
            yield piece
            piece = Piece(group.prompt_ids, [], [])
        piece.samples.append(sample)
        piece.advantages.append(advantage)
    if piece.samples:
        yield piece
