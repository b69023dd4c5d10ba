"""Follows a job through `squeue` and its log. submitit's own state needs `sacct`."""

import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT", "FORGOTTEN"),
}
_LONGEST_PAUSE_S = 30.0


class Job(NamedTuple):
    id: str
    state: str
    """Slurm's word. FORGOTTEN once Slurm has dropped the job, and UNKNOWN when Slurm is silent."""
    time_left: str | None = None

    @property
    def is_live(self) -> bool:
        return self.state not in _ENDED


def ask(job_ids: Sequence[str]) -> dict[str, Job]:
    """One question for them all. `sacct` is asked only about jobs that `squeue` has forgotten."""
    jobs = {job_id: Job(job_id, "FORGOTTEN") for job_id in job_ids}
    if not jobs or not shutil.which("squeue"):
        return jobs
    wanted = "--jobs=" + ",".join({job_id.partition("_")[0] for job_id in jobs})
    live = _run("squeue", "--noheader", "--array", "--states=all", "--format=%i|%T|%L", wanted)
    if live.returncode and "Invalid job id" not in live.stderr:
        return {job_id: Job(job_id, "UNKNOWN") for job_id in jobs}
    found = [Job(*line.split("|")) for line in live.stdout.splitlines()]
    if jobs.keys() - {job.id for job in found} and shutil.which("sacct"):
        past = _run(
            "sacct", "--noheader", "--parsable2", "--allocations", "--format=JobID,State", wanted
        )
        # A state may have more words, as in "CANCELLED by 1000".
        records = [
            Job(*line.split()[0].split("|")) for line in past.stdout.splitlines() if "|" in line
        ]
        found = [job for job in records if not job.is_live] + found
    return jobs | {job.id: job for job in found if job.id in jobs}


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True)


def state(job_id: str) -> str:
    return ask([job_id])[job_id].state


def is_live(job_id: str) -> bool:
    return ask([job_id])[job_id].is_live


def pause_s(waited_s: float) -> float:
    """Sites ask that the controller be left in peace, so questions thin out as a job ages."""
    return min(waited_s / 20, _LONGEST_PAUSE_S)


def follow(job_id: str, log: Path, show: Callable[[str], None]) -> str:
    """Show the job's log as it grows, and return the state in which the job ends."""
    started, next_question, shown_bytes, known = time.monotonic(), 0.0, 0, ""
    while True:
        if (now := time.monotonic()) >= next_question:
            next_question = now + pause_s(now - started)
            previous, known = known, state(job_id)
            if known != previous and known in ("PENDING", "RUNNING", "UNKNOWN"):
                show(f"job {job_id} is {known.lower()}")
        if log.exists():
            with log.open("rb") as file:
                file.seek(shown_bytes)
                lines = file.read().split(b"\n")[:-1]
            for line in lines:
                shown_bytes += len(line) + 1
                if not line.startswith(
                    (b"submitit INFO (", b"submitit WARNING (", b"submitit ERROR (")
                ):
                    show(line.decode(errors="replace"))
        if known in _ENDED:
            return known
        time.sleep(1)
