"""What each rank was doing at each moment of a run, and what the idle ones waited for."""

from collections import Counter
from typing import Any

import numpy as np

KINDS = ("idle", "generate", "train", "update", "switch", "checkpoint", "judge")
IDLE, GENERATE, TRAIN, UPDATE = range(4)


class Activity:
    def __init__(self, spans: list[dict[str, Any]], moments: int = 1200) -> None:
        ends = [span["ts"] + span["dur"] for span in spans if span["name"] == "update"]
        end_us = max(ends)
        self.wall_seconds = end_us / 1e6
        self._spans = [span for span in spans if span["ts"] < end_us]
        ranks = 1 + max(span["tid"] for span in spans)
        self.kinds = np.zeros((ranks, moments), np.int8)
        """An index into KINDS for each rank and moment."""
        self.is_trainer = np.zeros(self.kinds.shape, bool)
        has_role: set[int] = set()
        for span in sorted(self._spans, key=lambda span: span["ts"]):
            rank = span["tid"]
            kind = KINDS.index(span["name"])
            start = round(span["ts"] / end_us * moments)
            stop = round((span["ts"] + span["dur"]) / end_us * moments)
            self.kinds[rank, start:stop] = kind
            if kind in (GENERATE, TRAIN):
                # A rank's first role counts from the start of the run.
                since = start if rank in has_role else 0
                self.is_trainer[rank, since:] = kind == TRAIN
                has_role.add(rank)

    def shares(self) -> dict[str, float]:
        """Each activity's share of all ranks' time, with idle time split by its cause."""
        total_us = 1e6 * self.wall_seconds * len(self.kinds)
        spent: Counter[str] = Counter()
        for span in self._spans:
            spent[span["name"]] += span["dur"]
        shares = {kind: spent[kind] / total_us for kind in KINDS[1:]}
        idle = self.kinds == IDLE
        generating = (self.kinds == GENERATE).any(axis=0)
        training = (self.kinds == TRAIN).any(axis=0)
        # While both go on, an idle trainer lacks samples and an idle sampler lacks a new version.
        for_samples = idle & generating & (self.is_trainer | ~training)
        causes = {
            "idle: waiting for samples": for_samples,
            "idle: waiting for training": idle & training & ~for_samples,
            "idle: waiting for rewards or messages": idle & ~generating & ~training,
        }
        per_cell = max(0.0, 1 - sum(shares.values())) / max(1, idle.sum())
        return shares | {cause: float(cells.sum() * per_cell) for cause, cells in causes.items()}
