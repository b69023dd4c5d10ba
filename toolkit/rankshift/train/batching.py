"""Cuts a unit's groups into micro-batches, in a way that depends on the data alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rankshift.storage.trajectories import Group, Sample
from rankshift.train.algorithm import Algorithm


@dataclass
class Piece:
    """A prompt, and some of its samples with their advantages."""

    prompt_ids: list[int]
    samples: list[Sample]
    advantages: list[float]

    @property
    def tokens(self) -> int:
        return len(self.prompt_ids) + sum(len(sample.ids) for sample in self.samples)


def train_tokens(group: Group, algorithm: Algorithm) -> int:
    """What a group costs to train: 0 when it has no gradient to give."""
    return sum(piece.tokens for piece in _pieces(group, algorithm, budget=2**62))


def micro_batches(groups: Sequence[Group], algorithm: Algorithm, budget: int) -> list[list[Piece]]:
    batches: list[list[Piece]] = []
    for piece in (piece for group in groups for piece in _pieces(group, algorithm, budget)):
        if not batches or sum(other.tokens for other in batches[-1]) + piece.tokens > budget:
            batches.append([])
        batches[-1].append(piece)
    return batches


def _pieces(group: Group, algorithm: Algorithm, budget: int) -> Iterator[Piece]:
    """The whole group, if it fits."""
    # Each piece computes the prompt again, which does not pay when that is most of the piece.
    budget = max(budget, 2 * len(group.prompt_ids))
    piece = Piece(group.prompt_ids, [], [])
    for sample, advantage in algorithm.to_train(group):
        if piece.samples and piece.tokens + len(sample.ids) > budget:
            yield piece
            piece = Piece(group.prompt_ids, [], [])
        piece.samples.append(sample)
        piece.advantages.append(advantage)
    if piece.samples:
        yield piece
