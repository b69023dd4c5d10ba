"""Follows a job through `squeue` and its log. submitit's own state needs `sacct`."""

import math
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from rankshift.config.job import SlurmConfig
from rankshift.printing import without_control_codes

_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT", "FORGOTTEN"),
}
_LONGEST_PAUSE_S = 30.0
HELD = "REQUEUE_HOLD"
"""It stays in the queue, and will not start by itself."""
_HOLDS = re.compile(
    r"JobHoldMaxRequeue|requeued?.+held|SPECIAL_EXIT|REQUEUE_HOLD|BadConstraints", re.IGNORECASE
)


class Job(NamedTuple):
    id: str
    state: str
    """Slurm's word. FORGOTTEN once Slurm has dropped the job, and UNKNOWN when Slurm is silent."""
    time_left: str | None = None
    nodes: str = ""

    @property
    def seconds_left(self) -> float:
        is_known = self.time_left and self.time_left[0].isdigit()
        return SlurmConfig(time=str(self.time_left)).time_seconds if is_known else math.inf

    @property
    def is_live(self) -> bool:
        return self.state not in _ENDED


def ask(job_ids: Sequence[str]) -> dict[str, Job]:
    """One question for each cluster. An id may end in @CLUSTER."""
    jobs = {job_id: Job(job_id, "FORGOTTEN") for job_id in job_ids}
    for cluster in {job_id.partition("@")[2] for job_id in jobs if shutil.which("squeue")}:
        own = {at.partition("@")[0]: at for at in jobs if at.partition("@")[2] == cluster}
        for job in _on(cluster, set(own)):
            if job.id in own:
                jobs[own[job.id]] = job._replace(id=own[job.id])
    return jobs


def _on(cluster: str, ids: set[str]) -> list[Job]:
    """`sacct` is asked only about jobs that `squeue` has forgotten."""
    wanted = ["--noheader", "--jobs=" + ",".join({job_id.partition("_")[0] for job_id in ids})]
    wanted += [f"--clusters={cluster}"] * bool(cluster)
    live = _run("squeue", "--array", "--states=all", "--format=%i|%T|%L|%N|%r", *wanted)
    if live.returncode and "Invalid job id" not in live.stderr:
        return [Job(job_id, "UNKNOWN") for job_id in ids]
    found = [
        Job(job_id, HELD if _HOLDS.search(f"{word} {reason}") else word, left, nodes)
        for job_id, word, left, nodes, reason in _rows(live.stdout, 5)
    ]
    if ids - {job.id for job in found} and shutil.which("sacct"):
        past = _run("sacct", "--parsable2", "--allocations", "--format=JobID,State", *wanted)
        # A state may have more words, as in "CANCELLED by 1000".
        rows = _rows(past.stdout, 2)
        records = [Job(each, words.split()[0]) for name, words in rows for each in _tasks(name)]
        found = [job for job in records if not job.is_live] + found
    return found


def _rows(text: str, fields: int) -> list[list[str]]:
    return [line.split("|", fields - 1) for line in text.splitlines() if "|" in line]


def _tasks(name: str) -> list[str]:
    """Tasks that never started share a record, such as 12_[3-9,11%4]."""
    if not (ranges := re.fullmatch(r"(\d+)_\[([\d,-]+)(%\d+)?\]", name)):
        return [name]
    ends = [list(map(int, part.split("-"))) for part in ranges[2].split(",")]
    return [f"{ranges[1]}_{task}" for each in ends for task in range(each[0], each[-1] + 1)]


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    # A user's defaults, such as SQUEUE_PARTITION, would hide jobs.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SACCT_"))}
    return subprocess.run(command, capture_output=True, text=True, env=env)


def state(job_id: str) -> str:
    return ask([job_id])[job_id].state


def how_to_release(job_id: str) -> str:
    """What to tell the user of a job that is `HELD`."""
    return (
        f"Slurm holds job {job_id} after its requeues. Run: scontrol release {job_id}. If it needs "
        f"a node that it has excluded as broken, first run: scontrol update JobId={job_id} "
        "ExcNodeList="
    )


def excluded_nodes(job_id: str) -> str:
    """The job's --exclude, as Slurm writes a list of nodes."""
    listed = _run("squeue", "--noheader", "--states=all", "--format=%x", f"--jobs={job_id}")
    return listed.stdout.strip().replace("(null)", "")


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
                    show(without_control_codes(line.decode(errors="replace")))
        if known in (*_ENDED, HELD):
            return known
        time.sleep(1)
