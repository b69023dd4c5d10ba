"""All that rank 0 hears of a scored group. Its size does not depend on the number of tokens."""

import zlib
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankshift.samples.group import Group, Heading
from rankshift.samples.sample import Sample
from rankshift.samples.sequence import IDS, VERSION, TokenSequence


class SampleSummary(NamedTuple):
    reward: float | None
    scores: dict[str, float | None]
    lost: str | None
    ended: bool
    trained_tokens: int
    checksum: int
    """Of the ids that were sampled. It tells equal answers from others."""

    @classmethod
    def of(cls, sample: Sample) -> "SampleSummary":
        checksum = zlib.crc32(b"".join(each.of_trained(IDS).tobytes() for each in sample.sequences))
        return cls(
            sample.reward, sample.scores, sample.lost, sample.ended, sample.trained_tokens, checksum
        )


@dataclass(frozen=True)
class GroupSummary:
    heading: Heading
    samples: list[SampleSummary]
    sums: dict[str, float]
    """Of each column of numbers but the ids, over the tokens that were sampled."""
    counts: Counter[str]
    """The samples' own, added up."""
    logged: dict[str, list[float]]
    score_seconds: float

    @classmethod
    def of(cls, group: Group, score_seconds: float) -> "GroupSummary":
        samples = [SampleSummary.of(sample) for sample in group.samples]
        counts = sum((sample.counts for sample in group.samples), Counter[str]())
        counts["sequences"] = len(group.sequences)
        counts["tokens"] = len(group.prompt_ids) + sum(map(len, group.sequences))
        return cls(
            heading=group.heading,
            samples=samples,
            sums=_sums(group),
            counts=counts,
            logged=group.logged,
            score_seconds=score_seconds,
        )


def _sums(group: Group) -> dict[str, float]:
    whole = TokenSequence.join(group.sequences)
    whole.tokens[VERSION] = np.concatenate([group.versions_of(each) for each in group.sequences])
    return {
        name: float(whole.of_trained(name).sum(dtype=np.float64))
        for name, values in whole.tokens.items()
        if name != IDS and np.issubdtype(values.dtype, np.number)
    }
