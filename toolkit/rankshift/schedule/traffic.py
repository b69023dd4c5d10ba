"""The bytes that a rank sends and receives in an update, as worker/exchange.py moves them."""

import math
from typing import NamedTuple


class Traffic(NamedTuple):
    parameters: int
    ranks_per_node: int
    weight_bytes: int
    gradient_bytes: int
    is_sharded: bool

    def of_sampler(self, workers: int) -> float:
        """The bytes that a sampler moves.

        Its own subgroups' gradients come in, and weights go to and from each other node.
        """
        others = math.ceil(workers / self.ranks_per_node) - 1
        return self.parameters / workers * (self.gradient_bytes + 2 * others * self.weight_bytes)

    def of_trainer(self, workers: int, trainers: int) -> float:
        """The bytes that a trainer moves. No rank moves more, so this sets the update's time."""
        if trainers == workers and not self.is_sharded:
            gradients = min(2, workers - 1) - 1 / workers
        else:
            summing = 0 if self.is_sharded else 2 * (trainers - 1) / trainers
            # What it holds of its own subgroups is neither sent nor received.
            gradients = summing + (1 - 2 / workers) / trainers
        return self.of_sampler(workers) + gradients * self.parameters * self.gradient_bytes
