"""Lets the supervised rows of a pass share what they begin with, such as a list of tools."""

from collections import defaultdict

from rankshift.samples.group import common_start
from rankshift.samples.sequence import TokenSequence
from rankshift.train.batching import Piece

# Rows that have fewer tokens in common gain too little.
_LEAST_TOKENS = 16


def share_starts(pieces: list[Piece]) -> list[Piece]:
    """Join pieces that begin alike into one, whose prompt is that beginning."""
    alone = []
    by_start = defaultdict(list)
    for piece in pieces:
        # Equal ids may stand for different images, and several sequences share a prompt already.
        if piece.images or len(piece.examples) > 1 or len(piece.prompt_ids) < _LEAST_TOKENS:
            alone.append(piece)
        else:
            by_start[piece.prompt_ids[:_LEAST_TOKENS].tobytes()].append(piece)
    return alone + [_joined(alike) for alike in by_start.values()]


def _joined(pieces: list[Piece]) -> Piece:
    start = common_start([piece.prompt_ids for piece in pieces])
    examples = []
    for piece in pieces:
        (example,) = piece.examples
        rest = TokenSequence.given(piece.prompt_ids[len(start) :])
        examples.append(example._replace(sequence=TokenSequence.join([rest, example.sequence])))
    return Piece(start, examples)
