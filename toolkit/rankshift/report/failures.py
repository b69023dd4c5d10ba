"""A run's failures, what each cost, and the share of its time that was useful."""

from typing import Any

from rankshift.printing import fit_to_show
from rankshift.storage import attempts
from rankshift.storage.run_folder import RunFolder


def failures_of(folder: RunFolder) -> list[dict[str, Any]]:
    """`seconds` is the work that was lost, and the time until the next began, without the queue."""
    lines, found = attempts.read(folder), []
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
    """The steps that stand, over all the time that attempts have held their ranks."""
    if not (held_s := attempts.held_seconds(folder, is_running)):
        return None
    first = folder.first_step()
    return min(1.0, sum(line["step_time"] for line in folder.read_metrics()[first:]) / held_s)


def _gist(cause: str) -> str:
    first, *rest = cause.strip().splitlines() or [""]
    return f"{first} {rest[-1]}" if first.endswith("failed:") and rest else first.split(". ")[0]
