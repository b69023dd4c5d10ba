"""Finds ranks that take far longer than the others for the same work."""

from statistics import median
from typing import Any

import numpy as np

_WORK = {
    "generate": ("prompt_tokens", "decode_steps", "decode_rows", "context_tokens"),
    "train": ("groups", "prompt_tokens", "completion_tokens"),
}
# Less work than this says little.
_FAR_SLOWER, _LEAST_S, _LEAST_SPANS = 2.0, 2.0, 4


def slow_ranks(events: list[dict[str, Any]]) -> dict[int, str]:
    """A sentence for each, from a trace's events."""
    found = {}
    for name, keys in _WORK.items():
        own = (event for event in events if event["name"] == name)
        rows = [(e["tid"], e["dur"] / 1e6, *(e["args"].get(k, 0) for k in keys)) for e in own]
        if not (rows := [row for row in rows if any(row[2:])]):
            continue
        ranks, seconds, work = (table := np.array(rows))[:, 0], table[:, 1], table[:, 2:]
        expected = work @ np.linalg.lstsq(work, seconds)[0]
        paces = {
            int(rank): seconds[its].sum() / expected[its].sum()
            for rank in np.unique(ranks)
            if (its := ranks == rank).sum() >= _LEAST_SPANS and expected[its].sum() > 0
        }
        for rank, pace in paces.items():
            factor = pace / median([paces[other] for other in paces if other != rank] or [pace])
            if factor >= _FAR_SLOWER and seconds[ranks == rank].sum() >= _LEAST_S:
                found[rank] = f"takes {factor:.1f} times as long as the others to {name}"
    return found
