"""A run's failures, what each cost, and the share of its time that was useful."""

from typing import Any

from rankshift.printing import fit_to_show
from rankshift.storage import attempts
from rankshift.storage.run_folder import RunFolder


def failures_of(folder: RunFolder) -> list[dict[str, Any]]:
    """Each failure's step, cause and cost.

    `seconds` is the work that was lost, and the time until the next began, without the queue.
    """
    lines = attempts.read(folder)
    found = []
    for at, line in enumerate(lines):
        if line["event"] != "failed":
            continue
        then = next((each for each in lines[at + 1 :] if each["event"] in ("start", "failed")), {})
        since = line["time"] if then.get("is_restart") else then.get("time", 0)
        seconds = line["lost_seconds"] + then.get("working", since) - since
        steps = max(0, line["step"] - line["checkpoint"])
        cause = fit_to_show(_gist(line["cause"]))
        found.append(
            {"step": line["step"], "cause": cause, "lost_steps": steps, "seconds": seconds}
        )
    return found


def useful_share(folder: RunFolder, is_running: bool = False) -> float | None:
    """The time of the steps that stand, over all the time that attempts have held their ranks."""
    held_s = attempts.held_seconds(folder, is_running)
    if not held_s:
        return None
    first = folder.first_step()
    useful_s = sum(line["step_time"] for line in folder.read_metrics()[first:])
    return min(1.0, useful_s / held_s)


def _gist(cause: str) -> str:
    """A cause's first sentence or, for a traceback, its first and last lines."""
    lines = cause.strip().splitlines() or [""]
    if lines[0].endswith("failed:") and len(lines) > 1:
        return f"{lines[0]} {lines[-1]}"
    return lines[0].split(". ")[0]
