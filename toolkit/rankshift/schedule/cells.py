"""How a job's ranks are grouped: into engines, shard groups and cells. That never changes."""

import math
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Cells:
    """A cell is the fewest neighbouring ranks that make whole engines and whole shard groups.

    It changes role as one. Where the ranks do not fill whole cells, as after the loss of a node,
    the first ones are spare: each of their engines is on its own, and never trains.
    """

    ranks: int
    shards: int = 1
    """The ranks that hold one model between them when they train."""
    tensor_parallel: int = 1
    """The ranks that hold one engine between them."""

    @cached_property
    def size(self) -> int:
        return math.lcm(self.shards, self.tensor_parallel)

    @cached_property
    def count(self) -> int:
        return self.ranks // self.size

    @cached_property
    def spare_ranks(self) -> int:
        return self.ranks % self.size

    @cached_property
    def engines(self) -> int:
        return self.ranks // self.tensor_parallel

    @cached_property
    def engines_per_cell(self) -> int:
        return self.size // self.tensor_parallel

    @cached_property
    def spare_engines(self) -> int:
        return self.spare_ranks // self.tensor_parallel

    def engines_of(self, cell: int) -> range:
        first = self.spare_engines + cell * self.engines_per_cell
        return range(first, first + self.engines_per_cell)

    def around(self, rank: int) -> range:
        """Return the ranks of this rank's cell or, for a spare rank, those of its engine."""
        if rank < self.spare_ranks:
            return self.engine_ranks(rank // self.tensor_parallel)
        first = rank - (rank - self.spare_ranks) % self.size
        return range(first, first + self.size)

    def engine_ranks(self, engine: int) -> range:
        return range(engine * self.tensor_parallel, (engine + 1) * self.tensor_parallel)
