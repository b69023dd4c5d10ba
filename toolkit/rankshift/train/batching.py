"""Cuts a unit's groups into micro-batches, in a way that depends on the data alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rankshift.algorithm.presets import Algorithm
from rankshift.samples import Group, Sample


@dataclass
class Piece:
    """A prompt, and some of its samples with their advantages."""

    prompt_ids: list[int]
    samples: list[Sample]
    advantages: list[float]

    def tokens(self, shares_prompt: bool = True) -> int:
        """Without a shared prompt, each sample has a row as long as the longest."""
        lengths = [len(sample.ids) for sample in self.samples]
        if shares_prompt:
            return len(self.prompt_ids) + sum(lengths)
        return len(lengths) * (len(self.prompt_ids) + max(lengths))


def train_tokens(group: Group, algorithm: Algorithm) -> int:
    """What a group costs to train: 0 when it has no gradient to give."""
    lengths = [len(sample.ids) for sample, _ in algorithm.to_train(group)]
    return len(group.prompt_ids) + sum(lengths) if lengths else 0


def micro_batches(
    groups: Sequence[Group], algorithm: Algorithm, budget: int, shares_prompts: bool = True
) -> list[list[Piece]]:
    batches: list[list[Piece]] = []
    for piece in (p for group in groups for p in _pieces(group, algorithm, budget, shares_prompts)):
        if not batches or sum(p.tokens(shares_prompts) for p in [*batches[-1], piece]) > budget:
            batches.append([])
        batches[-1].append(piece)
    return batches


def _pieces(group: Group, algorithm: Algorithm, budget: int, shares: bool) -> Iterator[Piece]:
    """The whole group, if it fits."""
    # Each piece computes a shared prompt again, which does not pay when that is most of the piece.
    budget = max(budget, 2 * len(group.prompt_ids)) if shares else budget
    piece = Piece(group.prompt_ids, [], [])
    for sample, advantage in algorithm.to_train(group):
        grown = Piece(group.prompt_ids, [*piece.samples, sample], [*piece.advantages, advantage])
        if piece.samples and grown.tokens(shares) > budget:
            yield piece
            grown = Piece(group.prompt_ids, [sample], [advantage])
        piece = grown
    if piece.samples:
        yield piece
