"""logs/attempts.jsonl: each start of a run, and what became of it. See docs/run-folder.md."""

import os
import time
from typing import Any

from rankshift.printing import fit_to_show
from rankshift.storage import files
from rankshift.storage.run_folder import RunFolder


def read(folder: RunFolder) -> list[dict[str, Any]]:
    return files.read_lines(folder.attempts)


def note(folder: RunFolder, event: str, /, **facts: Any) -> None:
    lines = [*read(folder), {"event": event, "time": time.time(), **facts}]
    files.write_lines(folder.attempts, lines)


def note_start(folder: RunFolder, workers: int, gpus: int = 0, is_restart: bool = False) -> None:
    """Record an attempt's start, and the failure of the one before if that has ended unrecorded.

    Call it before this attempt has written anything else. A restart has held its nodes meanwhile.
    """
    lines = read(folder)
    if lines and lines[-1]["event"] == "start" and not folder.is_finished():
        note_failure(folder, read_cause(folder), _last_sign_of_life(folder))
    note(
        folder,
        "start",
        pid=os.getpid(),
        workers=workers,
        gpus=gpus,
        checkpoint=folder.saved_steps(),
        steps=len(folder.read_metrics()),
        earlier_rank_seconds=rank_seconds(folder, is_running=is_restart),
        earlier_seconds=held_seconds(folder, is_running=is_restart),
        is_restart=is_restart,
    )


def note_working(folder: RunFolder) -> None:
    """Record that everything is loaded, and the first rollout begins."""
    *earlier, start = read(folder)
    files.write_lines(folder.attempts, [*earlier, start | {"working": time.time()}])


def recorded_cause(folder: RunFolder) -> str | None:
    """The first cause of the last failure, or None where no rank has begun to write one."""
    try:
        cause = folder.failure.read_text(errors="replace")
    except FileNotFoundError:
        return None
    except OSError as error:
        return f"its cause is in {folder.failure}, which cannot be read: {error.strerror}.\n"
    if cause.strip("\0 \n"):
        return fit_to_show(cause)
    return f"a rank failed, and could not write why in {folder.failure}. The disk may be full.\n"


def read_cause(folder: RunFolder) -> str:
    return recorded_cause(folder) or "no rank said why\n"


def note_failure(folder: RunFolder, cause: str, at: float, **facts: Any) -> None:
    """Record a failure, with the seconds of work since the attempt began that no checkpoint has."""
    lines = read(folder)
    last = lines[-1] if lines else {}
    metrics = folder.read_metrics()
    lost_s = 0.0
    if "working" in last and not folder.is_finished():
        kept = range(last["checkpoint"], folder.saved_steps())
        kept_s = sum(line["step_time"] for line in metrics if line["step"] in kept)
        lost_s = at - last["working"] - kept_s
    facts |= {"step": len(metrics), "checkpoint": folder.saved_steps()}
    note(folder, "failed", time=at, cause=cause, lost_seconds=max(0.0, lost_s), **facts)


def last_start(folder: RunFolder) -> dict[str, Any] | None:
    return next((line for line in reversed(read(folder)) if line["event"] == "start"), None)


def has_gained(folder: RunFolder) -> bool:
    """Whether the last attempt saved a later step, or got further than the one before it."""
    start = last_start(folder)
    if start is None:
        return False
    return folder.saved_steps() > start["checkpoint"] or len(folder.read_metrics()) > start["steps"]


def rank_seconds(folder: RunFolder, is_running: bool = False) -> float:
    """All attempts' GPUs or CPU ranks times their time, with loading, saving and lost work."""
    start = last_start(folder)
    if not start:
        summary = folder.read_summary()
        manifest = folder.read_manifest()
        if summary and manifest:
            return summary["wall_seconds"] * manifest["hardware"]["workers"]
        return 0.0
    devices = start.get("gpus") or start["workers"]
    return start["earlier_rank_seconds"] + devices * _last_seconds(folder, start, is_running)


def held_seconds(folder: RunFolder, is_running: bool = False) -> float | None:
    """All attempts' time by the clock, or None for a run of release 0.1.0, which did not count."""
    start = last_start(folder)
    if not start:
        return None if folder.manifest.exists() else 0.0
    earlier = start.get("earlier_seconds")
    return None if earlier is None else earlier + _last_seconds(folder, start, is_running)


def _last_seconds(folder: RunFolder, start: dict[str, Any], is_running: bool) -> float:
    """How long the last attempt has run."""
    end = time.time() if is_running else _last_sign_of_life(folder)
    return max(0.0, end - start["time"])


def _last_sign_of_life(folder: RunFolder) -> float:
    written = [folder.log, folder.trace, folder.summary]
    # A later job that fails before its start writes its cause too, perhaps days later.
    if not _has_ended_in_good_order(folder):
        written.append(folder.failure)
    return max((path.stat().st_mtime for path in written if path.exists()), default=0.0)


def _has_ended_in_good_order(folder: RunFolder) -> bool:
    events = [line["event"] for line in read(folder) if line["event"] in ("start", "stopped")]
    return events[-1:] == ["stopped"] or folder.is_finished()
