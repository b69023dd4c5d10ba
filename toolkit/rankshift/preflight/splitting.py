"""From which length on a sample is split over several ranks, and over how many at most.

A split changes the bits. So nothing here looks at the workers, the shards or the backend.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from rankshift.config import Config
from rankshift.errors import InputError

if TYPE_CHECKING:
    from rankshift.models.shape import Shape  # torch takes seconds to import


class Split(NamedTuple):
    max_rank_tokens: int | None = None
    most_ranks: int = 1

    @classmethod
    def stored_in(cls, manifest: dict[str, Any]) -> Self:
        """Read a run's split from its manifest. A run that has stored none never splits."""
        return cls(manifest.get("max_rank_tokens"), manifest.get("most_split_ranks", 1))

    @classmethod
    def evenly(cls, tokens: int, ranks: int) -> Self:
        """Return the split that shares out a sample of so many tokens over so many ranks."""
        if ranks == 1:
            return cls()
        return cls(math.ceil(tokens / ranks), ranks)


def most_possible_ranks(shape: "Shape") -> int:
    """Return the largest power of two that a model's attention can be split over."""
    if shape.why_not_packed:
        return 1
    return math.gcd(shape.heads, 2**30)


def named_split(config: Config, shape: "Shape", longest: int) -> Split:
    """Return the split that `train.max_rank_tokens` names, for samples of up to `longest`."""
    tokens = config.train.max_rank_tokens
    if not isinstance(tokens, int):
        return Split()
    if shape.why_not_packed:
        raise InputError(
            f"train.max_rank_tokens: the attention of {config.model.name} cannot be split, since "
            f"{shape.why_not_packed}. Leave the key out."
        )
    ranks = 1
    while ranks * tokens < longest:
        ranks *= 2
    if shape.heads % ranks:
        least = math.ceil(longest / most_possible_ranks(shape))
        raise InputError(
            f"train.max_rank_tokens is {tokens}, so the longest sample, of {longest} tokens, is "
            f"split over {ranks} ranks. They cannot share the model's {shape.heads} attention "
            f"heads equally. Raise it to {least}, or lower data.max_prompt_tokens."
        )
    return Split(tokens, ranks)
