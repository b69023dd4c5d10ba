"""How the trainers hold the model, once the memory plan has settled every `auto`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class TrainingSetup:
    shards: int = 1
    activation_checkpointing: bool | Literal["host"] = False
    max_rank_tokens: int | None = None
    """A longer micro-batch is split over several ranks. None where none is ever split."""
    most_split_ranks: int = 1
    """The most ranks that one micro-batch is split over. It is a power of two."""
    host_sum_fraction: float = 0.0
    """The share of a trainer's exact sum that stays in host memory."""
    may_leave_in_mid_step: bool = True
    """Whether the host has room for the sum of a cell that goes to rollout before the update."""

    def budget(self, micro_batch_tokens: int) -> int:
        """Return the most tokens that samples are put together to. Cutting beats splitting."""
        return min(micro_batch_tokens, self.max_rank_tokens or micro_batch_tokens)

    def ranks_for(self, tokens: int) -> int:
        """Return how many ranks compute a micro-batch of this length between them."""
        ranks = 1
        if self.max_rank_tokens is None:
            return ranks
        while tokens > ranks * self.max_rank_tokens and ranks < self.most_split_ranks:
            ranks *= 2
        return ranks
