"""The end of a run's trace. The whole of a long run on many GPUs has gigabytes."""

import json
from typing import Any

from rankshift.printing import log
from rankshift.storage.run_folder import RunFolder

Span = dict[str, Any]
_MOST_BYTES = 2**25
_SPAN_BEGINS = b'{"name": '


def recent_spans(folder: RunFolder, most_bytes: int = _MOST_BYTES) -> tuple[list[Span], int | None]:
    """The spans of the last steps, and how many steps those are if they are not all."""
    size = folder.trace.stat().st_size if folder.trace.exists() else 0
    if size <= most_bytes:
        return folder.read_spans(), None
    try:
        with folder.trace.open("rb") as file:
            file.seek(size - most_bytes)
            _, begins, rest = file.read().partition(_SPAN_BEGINS)
        spans = json.loads(b'{"traceEvents": [' + begins + rest)["traceEvents"] if begins else []
    except (OSError, ValueError) as error:
        log.warning(f"cannot read {folder.trace}: {error}. The timeline so far is lost.")
        return [], None
    # Each checkpoint adds the spans rank by rank, so the steps that rank 0 has here are whole.
    steps = {span["args"]["step"] for span in spans if (span["tid"], span["name"]) == (0, "update")}
    if len(steps) < 2:
        return recent_spans(folder, 2 * most_bytes)
    return last_steps(spans, len(steps) - 1), len(steps) - 1


def last_steps(spans: list[Span], count: int) -> list[Span]:
    """The spans of a run's last steps, on a clock that begins with them."""
    updates = [span for span in spans if span["name"] == "update"]
    first = max(span["args"]["step"] for span in updates) - count + 1
    ends = [span["ts"] + span["dur"] for span in updates if span["args"]["step"] < first]
    start_us = max(ends, default=0)
    later = []
    for span in spans:
        end_us = span["ts"] + span["dur"]
        if end_us >= start_us:
            began_us = max(span["ts"], start_us)
            later.append(span | {"ts": began_us - start_us, "dur": end_us - began_us})
    return later
