"""A run's micro-batches. The rank that scores a group and the ranks that train it cut it alike."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankshift.algorithm.presets import Algorithm
from rankshift.models.module import Model
from rankshift.models.shape import Shape
from rankshift.samples.group import Group
from rankshift.schedule.messages import BatchSize, GroupId, Kind, Round
from rankshift.train.batching import Piece, pieces_of
from rankshift.train.setup import TrainingSetup
from rankshift.train.shared_starts import share_starts


class Pass(NamedTuple):
    """What one forward and backward pass computes."""

    pieces: list[Piece]
    ranks: int = 1
    """How many neighbouring ranks compute it between them."""

    @property
    def prompt_tokens(self) -> float:
        """This rank's share of the prompts' tokens."""
        return sum(len(piece.prompt_ids) for piece in self.pieces) / self.ranks

    @property
    def tokens(self) -> float:
        """This rank's share of all tokens."""
        return sum(piece.tokens() for piece in self.pieces) / self.ranks


class Cut:
    """Each of a group's pieces is one micro-batch."""

    def __init__(
        self, model: Model, algorithm: Algorithm, micro_batch_tokens: int, setup: TrainingSetup
    ) -> None:
        self._algorithm = algorithm
        self._setup = setup
        self._budget = setup.budget(micro_batch_tokens)
        self._is_packed = model.shares_prompts
        self._placeholders = model.never_sampled
        shape = Shape.read(model.folder)
        multiplied = shape.multiplied_in_a_layer + shape.hidden * shape.vocabulary / shape.layers
        self._cost_of_a_pair = 2 * shape.queries / multiplied
        """What it costs one token to attend to another, as a share of its other arithmetic."""

    def pieces(self, group: Group) -> list[Piece]:
        pieces = list(pieces_of(group, self._algorithm, self._budget, self._is_packed))
        if group.images and any(np.isin(s.ids, self._placeholders).any() for s in group.sequences):
            # A sequence with an image of its own cannot go on from a prompt that others share.
            return [replace(piece, examples=[each]) for piece in pieces for each in piece.examples]
        return pieces

    def sizes(self, group: Group) -> tuple[BatchSize, ...]:
        """Describe a group's micro-batches. It has none when it has no gradient to give."""
        sizes = []
        for piece in self.pieces(group):
            tokens = piece.tokens(self._is_packed)
            cost = tokens + self._cost_of_a_pair * piece.attended_pairs()
            sizes.append(BatchSize(tokens, cost, self._setup.ranks_for(tokens)))
        return tuple(sizes)

    def passes(
        self, rounds: Sequence[Round], seat: int, pieces: Mapping[GroupId, list[Piece]]
    ) -> list[Pass | None]:
        """Return one seat's passes. Each of a cell's seats has as many, if need be empty ones."""
        passes: list[Pass | None] = []
        for seats in rounds:
            own = [pieces[name][number] for name, number in seats[seat]]
            if not self._is_packed:
                # On the padded path each piece is a call of the model, and so a pass.
                passes += [Pass([piece]) for piece in own]
                passes += [None] * (max(map(len, seats)) - len(own))
            elif own:
                ranks = self._setup.ranks_for(own[0].tokens())
                # A held-out piece stays apart, since its own loss is wanted.
                if self._algorithm.loss == "sft" and seats[seat][0].group.kind is Kind.TRAINING:
                    own = share_starts(own)
                passes.append(Pass(own, ranks))
            else:
                passes.append(None)
        return passes
