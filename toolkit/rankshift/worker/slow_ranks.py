"""Finds ranks that take far longer than the others for the same work."""

from statistics import median
from typing import Any

import numpy as np

_WORK = {
    "generate": ("prompt_tokens", "decode_steps", "decode_rows", "context_tokens"),
    "train": ("passes", "prompt_tokens", "completion_tokens"),
}
_FAR_SLOWER = 2.0
# Less work than this says little.
_LEAST_S = 2.0
_LEAST_SPANS = 4


def slow_ranks(events: list[dict[str, Any]], shards: int = 1) -> dict[int, str]:
    """Return a sentence about each rank that a trace's events show to be slow."""
    found = {}
    for name, keys in _WORK.items():
        rows = _rows(events, name, keys)
        # The ranks of a shard group wait for each other, so all take the time of the slowest.
        if not rows or (name == "train" and shards > 1):
            continue
        table = np.array(rows)
        ranks = table[:, 0]
        seconds = table[:, 1]
        paces = _paces(ranks, seconds, work=table[:, 2:])
        for rank, pace in paces.items():
            others = [paces[other] for other in paces if other != rank]
            factor = pace / median(others or [pace])
            if factor >= _FAR_SLOWER and seconds[ranks == rank].sum() >= _LEAST_S:
                found[rank] = f"takes {factor:.1f} times as long as the others to {name}"
    return found


def _rows(events: list[dict[str, Any]], name: str, keys: tuple[str, ...]) -> list[list[float]]:
    """Return the rank, the seconds and the amounts of work of each such span that did any."""
    rows = []
    for event in events:
        if event["name"] != name:
            continue
        work = [event["args"].get(key, 0) for key in keys]
        if any(work):
            rows.append([event["tid"], event["dur"] / 1e6, *work])
    return rows


def _paces(ranks: np.ndarray, seconds: np.ndarray, work: np.ndarray) -> dict[int, float]:
    """Return each rank's time, divided by what a fit to all spans expects for its work."""
    expected = work @ np.linalg.lstsq(work, seconds)[0]
    paces = {}
    for rank in np.unique(ranks):
        is_own = ranks == rank
        if np.count_nonzero(is_own) >= _LEAST_SPANS and expected[is_own].sum() > 0:
            paces[int(rank)] = seconds[is_own].sum() / expected[is_own].sum()
    return paces
