"""The bytes that a rank sends and receives in an update, as worker/exchange.py moves them."""

import math
from typing import NamedTuple


class Traffic(NamedTuple):
    parameters: int
    ranks_per_node: int
    weight_bytes: int
    gradient_bytes: int
    shards: int

    def of_sampler(self, workers: int, trainers: int = 1) -> float:
        """The bytes that a sampler moves.

        Its own subgroups' gradients come in, from each shard group if the trainers are sharded.
        Weights go to and from each other node.
        """
        others = math.ceil(workers / self.ranks_per_node) - 1
        sums = max(1, trainers // self.shards) if self.shards > 1 else 1
        return (
            self.parameters
            / workers
            * (sums * self.gradient_bytes + 2 * others * self.weight_bytes)
        )

    def of_trainer(self, workers: int, trainers: int) -> float:
        """The bytes that a trainer moves. No rank moves more, so this sets the update's time."""
        if self.shards > 1:
            # It sends its shard of the sum, and gets its own subgroups from each shard group.
            # What it holds of its own subgroups is neither sent nor received.
            sent = (1 - 1 / workers) / self.shards
            received = (trainers - 1) / self.shards / workers
            gradients = sent + received - 1 / workers
        elif trainers == workers:
            gradients = min(2, workers - 1) - 1 / workers
        else:
            summing = 2 * (trainers - 1) / trainers
            gradients = summing + (1 - 2 / workers) / trainers
        return self.of_sampler(workers) + gradients * self.parameters * self.gradient_bytes
