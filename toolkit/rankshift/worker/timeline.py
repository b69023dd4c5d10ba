"""What each rank did and when, and the totals and trace that follow from it."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from rankshift.printing import log
from rankshift.storage import files
from rankshift.storage.run_folder import RunFolder
from rankshift.worker.slow_ranks import slow_ranks

_BUSY = ("generate", "train", "judge", "update")
# Decode steps that follow each other this closely are shown as one span.
_JOIN_WITHIN_S = 1e-3


@dataclass
class Span:
    name: str
    step: int
    start_s: float
    seconds: float = 0.0
    details: dict[str, Any] = field(default_factory=dict)
    """Amounts of work, from which the simulator learns costs, or a switch's timed parts."""

    @property
    def end_s(self) -> float:
        return self.start_s + self.seconds


@dataclass(frozen=True)
class Usage:
    """Totals over the steps so far, summed over restarts."""

    wall_seconds: float = 0.0
    rank_seconds: float = 0.0
    busy_seconds: float = 0.0
    resizes: int = 0

    def plus(self, spans_by_rank: list[list[Span]]) -> "Usage":
        """Return these totals with later spans added, whose clock goes on from `wall_seconds`."""
        spans = list(chain.from_iterable(spans_by_rank))
        end_s = max((s.end_s for s in spans if s.name == "update"), default=self.wall_seconds)
        # A job that was stopped has begun work that the next one will do again.
        spans = [span for span in spans if span.start_s < end_s]
        resizes = [span for span in spans if span.name == "switch"]
        return Usage(
            end_s,
            self.rank_seconds + (end_s - self.wall_seconds) * len(spans_by_rank),
            self.busy_seconds + sum(span.seconds for span in spans if span.name in _BUSY),
            self.resizes + len(resizes),
        )


class Timeline:
    """One rank's spans. All ranks create theirs just after a barrier, so their clocks agree."""

    def __init__(self, start_s: float) -> None:
        self._origin = time.perf_counter() - start_s
        self.spans: list[Span] = []

    def hand_over(self) -> list[Span]:
        """Return the spans that have ended since the last call."""
        spans = self.spans
        self.spans = []
        return spans

    def now(self) -> float:
        return time.perf_counter() - self._origin

    @contextmanager
    def part(self, span: Span, name: str) -> Iterator[None]:
        """Time the block, and note that in the span's details."""
        began = self.now()
        yield
        span.details[f"{name}_seconds"] = self.now() - began

    @contextmanager
    def span(self, name: str, step: int) -> Iterator[Span]:
        """Record the block as a span."""
        span = Span(name, step, self.now())
        yield span
        span.seconds = self.now() - span.start_s
        last = self.spans[-1] if self.spans else None
        if last and name == last.name == "generate" and span.start_s - last.end_s < _JOIN_WITHIN_S:
            last.seconds = span.end_s - last.start_s
            for key, amount in span.details.items():
                last.details[key] = last.details.get(key, 0) + amount
        else:
            self.spans.append(span)


class Trace:
    """The Chrome trace, on rank 0. A span is sent, added up and encoded only once."""

    def __init__(
        self, folder: RunFolder, usage: Usage, facts: dict[str, Any], name: Callable[[int], str]
    ) -> None:
        """Begin with what earlier jobs did before this one's clock started."""
        self.usage = usage
        self._folder = folder
        self._facts = facts
        self._name = name
        self._known_slow: set[int] = set()
        earlier = folder.read_spans() if usage.wall_seconds else []
        self._events = [json.dumps(e) for e in earlier if e["ts"] < int(usage.wall_seconds * 1e6)]

    def extend(self, spans_by_rank: list[list[Span]]) -> None:
        """Add these spans, warn of slow ranks, and write the file anew."""
        self.usage = self.usage.plus(spans_by_rank)
        new = []
        for rank, spans in enumerate(spans_by_rank):
            new += [_event(rank, span) for span in spans]
        self._events += map(json.dumps, new)
        for rank, finding in slow_ranks(new, self._facts["shards"]).items():
            if rank not in self._known_slow:
                self._known_slow.add(rank)
                log.warning(f"{self._name(rank)} {finding}.")
        events = ", ".join(self._events)
        facts = json.dumps(self._facts)
        text = f'{{"traceEvents": [{events}], "otherData": {facts}}}\n'
        files.write_bytes(self._folder.trace, text.encode())


def _event(rank: int, span: Span) -> dict[str, Any]:
    return {
        "name": span.name,
        "ph": "X",
        "pid": 0,
        "tid": rank,
        "ts": int(span.start_s * 1e6),
        "dur": int(span.end_s * 1e6) - int(span.start_s * 1e6),
        "args": {"step": span.step} | span.details,
    }
