"""What each rank was doing at each moment of a run, and what the idle ones waited for."""

from collections import Counter
from typing import Any

import numpy as np

KINDS = ("idle", "generate", "train", "update", "switch", "checkpoint", "judge")
IDLE, GENERATE, TRAIN, UPDATE = range(4)


class Activity:
    def __init__(self, spans: list[dict[str, Any]], moments: int = 1200) -> None:
        ends = [span["ts"] + span["dur"] for span in spans if span["name"] == "update"]
        self.wall_seconds = max(ends) / 1e6
        self._spans = [span for span in spans if span["ts"] < max(ends)]
        self.kinds = np.zeros((1 + max(span["tid"] for span in spans), moments), np.int8)
        """An index into KINDS for each rank and moment."""
        self.is_trainer = np.zeros(self.kinds.shape, bool)
        has_role: set[int] = set()
        for span in sorted(self._spans, key=lambda span: span["ts"]):
            rank, kind = span["tid"], KINDS.index(span["name"])
            start, stop = (
                round(us / max(ends) * moments) for us in (span["ts"], span["ts"] + span["dur"])
            )
            self.kinds[rank, start:stop] = kind
            if kind in (GENERATE, TRAIN):
                self.is_trainer[rank, start if rank in has_role else 0 :] = kind == TRAIN
                has_role.add(rank)

    def shares(self) -> dict[str, float]:
        """Each activity's share of all ranks' time, with idle time split by its cause."""
        total_us = 1e6 * self.wall_seconds * len(self.kinds)
        spent: Counter[str] = Counter()
        for span in self._spans:
            spent[span["name"]] += span["dur"]
        shares = {kind: spent[kind] / total_us for kind in KINDS[1:]}
        idle = self.kinds == IDLE
        generating, training = ((self.kinds == kind).any(axis=0) for kind in (GENERATE, TRAIN))
        # While both go on, an idle trainer lacks samples and an idle sampler lacks a new version.
        for_samples = idle & generating & (self.is_trainer | ~training)
        causes = {
            "idle: waiting for samples": for_samples,
            "idle: waiting for training": idle & training & ~for_samples,
            "idle: waiting for rewards or messages": idle & ~generating & ~training,
        }
        per_cell = max(0.0, 1 - sum(shares.values())) / max(1, idle.sum())
        return shares | {cause: float(cells.sum() * per_cell) for cause, cells in causes.items()}
