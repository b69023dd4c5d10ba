"""logs/attempts.jsonl: each start of a run, and what became of it. See docs/run-folder.md."""

import os
import time
from typing import Any

from rankshift.storage import files
from rankshift.storage.run_folder import RunFolder


def read(folder: RunFolder) -> list[dict[str, Any]]:
    return files.read_lines(folder.attempts)


def note(folder: RunFolder, event: str, **facts: Any) -> None:
    lines = [*read(folder), {"event": event, "time": time.time(), **facts}]
    files.write_lines(folder.attempts, lines)


def note_start(folder: RunFolder, workers: int, gpus: int = 0) -> None:
    """Call it before this attempt has written anything else."""
    note(
        folder,
        "start",
        pid=os.getpid(),
        workers=workers,
        gpus=gpus,
        checkpoint=folder.saved_steps(),
        steps=len(folder.read_metrics()),
        earlier_rank_seconds=rank_seconds(folder),
    )


def last_start(folder: RunFolder) -> dict[str, Any] | None:
    return next((line for line in reversed(read(folder)) if line["event"] == "start"), None)


def has_gained(folder: RunFolder) -> bool:
    """Whether the last attempt saved a later step, or got further than the one before it."""
    start = last_start(folder)
    return start is not None and (
        folder.saved_steps() > start["checkpoint"] or len(folder.read_metrics()) > start["steps"]
    )


def rank_seconds(folder: RunFolder, is_running: bool = False) -> float:
    """All attempts' GPUs or CPU ranks times their time, with loading, saving and lost work."""
    if not (start := last_start(folder)):
        summary, manifest = folder.read_summary(), folder.read_manifest()
        return (
            summary["wall_seconds"] * manifest["hardware"]["workers"]
            if summary and manifest
            else 0.0
        )
    written = (folder.log, folder.trace, folder.summary, folder.failure)
    ends = [time.time()] if is_running else [p.stat().st_mtime for p in written if p.exists()]
    seconds = max([start["time"], *ends]) - start["time"]
    return start["earlier_rank_seconds"] + (start.get("gpus") or start["workers"]) * seconds
