"""Cuts a group into micro-batches, in a way that depends on the data alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankshift.algorithm.presets import Algorithm
from rankshift.samples.group import Group
from rankshift.samples.sequence import TokenSequence


class Example(NamedTuple):
    """One sequence, with what the loss needs to know of the sample that it belongs to."""

    sequence: TokenSequence
    advantage: float
    sample_tokens: int
    """The number of sampled tokens in all of that sample's sequences."""


@dataclass
class Piece:
    """A prompt, and some of the sequences that go on from it."""

    prompt_ids: np.ndarray
    examples: list[Example]

    @classmethod
    def filler(cls) -> "Piece":
        """Make a piece of three tokens, for a pass whose result is not used."""
        # With a single query, a GPU would take attention's kernel for decoding.
        return cls(np.zeros(2, np.int32), [Example(TokenSequence.sampled([0], [0.0]), 0.0, 1)])

    @property
    def sequences(self) -> list[TokenSequence]:
        return [example.sequence for example in self.examples]

    def tokens(self, shares_prompt: bool = True) -> int:
        """Count its tokens. Without a shared prompt, each row is as long as the longest."""
        lengths = [len(sequence) for sequence in self.sequences]
        if shares_prompt:
            return len(self.prompt_ids) + sum(lengths)
        return len(lengths) * (len(self.prompt_ids) + max(lengths))

    def attended_pairs(self) -> int:
        """Count how often one of its tokens attends to another."""
        prompt = len(self.prompt_ids)
        own = [len(each) * (2 * prompt + len(each)) for each in self.sequences]
        return (prompt**2 + sum(own)) // 2


def _examples(group: Group, algorithm: Algorithm) -> Iterator[Example]:
    for sample, advantage in algorithm.to_train(group):
        sample_tokens = sample.trained_tokens
        for sequence in sample.sequences:
            yield Example(sequence, advantage, sample_tokens)


def pieces_of(group: Group, algorithm: Algorithm, budget: int, shares: bool) -> Iterator[Piece]:
    """Cut a group into pieces within the budget. A group that fits is one piece."""
    # Each piece computes a shared prompt again, which does not pay when that is most of the piece.
    if shares:
        budget = max(budget, 2 * len(group.prompt_ids))
    piece = Piece(group.prompt_ids, [])
    for example in _examples(group, algorithm):
        grown = Piece(group.prompt_ids, [*piece.examples, example])
        if piece.examples and grown.tokens(shares) > budget:
            yield piece
            grown = Piece(group.prompt_ids, [example])
        piece = grown
    if piece.examples:
        yield piece
