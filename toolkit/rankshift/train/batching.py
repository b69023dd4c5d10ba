"""Cuts a group into micro-batches, in a way that depends on the data alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankshift.algorithm.presets import Algorithm
from rankshift.samples.group import Group
from rankshift.samples.image import Images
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
    images: Images = ()

    @classmethod
    def filler(cls) -> "Piece":
        """Make a piece of three tokens, for a pass whose result is not used."""
        # With a single query, a GPU would take attention's kernel for decoding.
        return cls(np.zeros(2, np.int32), [Example(TokenSequence.sampled([0], [0.0]), 0.0, 1)])

    @property
    def sequences(self) -> list[TokenSequence]:
        return [example.sequence for example in self.examples]

    def tokens(self, shares_prompt: bool = True) -> int:
        return count_tokens(len(self.prompt_ids), list(map(len, self.sequences)), shares_prompt)

    def attended_pairs(self) -> int:
        return count_pairs(len(self.prompt_ids), list(map(len, self.sequences)))


def count_tokens(prompt: int, lengths: Sequence[int], shares_prompt: bool) -> int:
    """Count a piece's tokens. Without a shared prompt, each row is as long as the longest."""
    if shares_prompt:
        return prompt + sum(lengths)
    return len(lengths) * (prompt + max(lengths))


def count_pairs(prompt: int, lengths: Sequence[int]) -> int:
    """Count how often one of a piece's tokens attends to another."""
    own = [length * (2 * prompt + length) for length in lengths]
    return (prompt**2 + sum(own)) // 2


def cut_lengths(prompt: int, lengths: Sequence[int], budget: int, shares: bool) -> Iterator[slice]:
    """Yield the runs of sequences that make pieces within the budget."""
    # Each piece computes a shared prompt again, which does not pay when that is most of the piece.
    if shares:
        budget = max(budget, 2 * prompt)
    start = 0
    for stop in range(1, len(lengths)):
        if count_tokens(prompt, lengths[start : stop + 1], shares) > budget:
            yield slice(start, stop)
            start = stop
    if lengths:
        yield slice(start, len(lengths))


def _examples(group: Group, algorithm: Algorithm) -> Iterator[Example]:
    for sample, advantage in algorithm.to_train(group):
        sample_tokens = sample.trained_tokens
        for sequence in sample.sequences:
            yield Example(sequence, advantage, sample_tokens)


def pieces_of(group: Group, algorithm: Algorithm, budget: int, shares: bool) -> Iterator[Piece]:
    """Cut a group into pieces within the budget. A group that fits is one piece."""
    examples = list(_examples(group, algorithm))
    lengths = [len(example.sequence) for example in examples]
    for run in cut_lengths(len(group.prompt_ids), lengths, budget, shares):
        yield Piece(group.prompt_ids, examples[run], group.images)
