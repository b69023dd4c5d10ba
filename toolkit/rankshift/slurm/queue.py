"""Follows a job through `squeue` and its log. submitit's own state needs `sacct`."""

import subprocess
import time
from collections.abc import Callable
from pathlib import Path

_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT", "FORGOTTEN"),
}
_LONGEST_PAUSE_S = 30.0


def state(job_id: str) -> str:
    """The job's state. FORGOTTEN once Slurm has dropped it, and UNKNOWN when Slurm is silent."""
    command = ["squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job_id}"]
    asked = subprocess.run(command, capture_output=True, text=True)
    if asked.returncode and "Invalid job id" not in asked.stderr:
        return "UNKNOWN"
    return asked.stdout.strip() or "FORGOTTEN"


def is_live(job_id: str) -> bool:
    return state(job_id) not in _ENDED


def follow(job_id: str, log: Path, show: Callable[[str], None]) -> str:
    """Show the job's log as it grows, and return the state in which the job ends."""
    started, next_question, shown_bytes, known = time.monotonic(), 0.0, 0, ""
    while True:
        if (now := time.monotonic()) >= next_question:
            # Sites ask that the controller be left in peace, so questions thin out as a job ages.
            next_question = now + min((now - started) / 20, _LONGEST_PAUSE_S)
            previous, known = known, state(job_id)
            if known != previous and known in ("PENDING", "RUNNING", "UNKNOWN"):
                show(f"job {job_id} is {known.lower()}")
        if log.exists():
            with log.open("rb") as file:
                file.seek(shown_bytes)
                lines = file.read().split(b"\n")[:-1]
            for line in lines:
                shown_bytes += len(line) + 1
                if not line.startswith(b"submitit "):
                    show(line.decode(errors="replace"))
        if known in _ENDED:
            return known
        time.sleep(1)
