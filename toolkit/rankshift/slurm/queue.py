"""Follows a job through `squeue` and its log. submitit's own state needs `sacct`."""

import math
import os
import re
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from rankshift.config.job import SlurmConfig
from rankshift.printing import without_control_codes

_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
    "FORGOTTEN",
}
_LONGEST_PAUSE_S = 30.0
HELD = "REQUEUE_HOLD"
"""The state of a job that stays in the queue, and will not start by itself."""
_SUBMITIT_LINES = (b"submitit INFO (", b"submitit WARNING (", b"submitit ERROR (")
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
    """Ask Slurm about these jobs, with one question for each cluster. An id may end in @CLUSTER."""
    jobs = {job_id: Job(job_id, "FORGOTTEN") for job_id in job_ids}
    if not shutil.which("squeue"):
        return jobs
    by_cluster: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for full_id in jobs:
        local_id, _, cluster = full_id.partition("@")
        by_cluster[cluster][local_id] = full_id
    for cluster, full_ids in by_cluster.items():
        for job in _ask_cluster(cluster, set(full_ids)):
            if job.id in full_ids:
                full_id = full_ids[job.id]
                jobs[full_id] = job._replace(id=full_id)
    return jobs


def _ask_cluster(cluster: str, ids: set[str]) -> list[Job]:
    """Ask `squeue` about these jobs, and `sacct` only if `squeue` has forgotten some."""
    without_tasks = {job_id.partition("_")[0] for job_id in ids}
    wanted = ["--noheader", "--jobs=" + ",".join(without_tasks)]
    if cluster:
        wanted.append(f"--clusters={cluster}")
    live = _run("squeue", "--array", "--states=all", "--format=%i|%T|%L|%N|%r", *wanted)
    if live.returncode and "Invalid job id" not in live.stderr:
        return [Job(job_id, "UNKNOWN") for job_id in ids]
    found = []
    for job_id, word, left, nodes, reason in _rows(live.stdout, 5):
        is_held = _HOLDS.search(f"{word} {reason}")
        found.append(Job(job_id, HELD if is_held else word, left, nodes))
    forgotten = ids - {job.id for job in found}
    if forgotten and shutil.which("sacct"):
        return _ended_jobs(wanted) + found
    return found


def _ended_jobs(wanted: list[str]) -> list[Job]:
    """The jobs that have ended according to `sacct`. `wanted` holds the options that name them."""
    past = _run("sacct", "--parsable2", "--allocations", "--format=JobID,State", *wanted)
    ended = []
    for name, words in _rows(past.stdout, 2):
        for job_id in _tasks(name):
            # A state may have more words, as in "CANCELLED by 1000".
            job = Job(job_id, words.split()[0])
            if not job.is_live:
                ended.append(job)
    return ended


def _rows(text: str, fields: int) -> list[list[str]]:
    return [line.split("|", fields - 1) for line in text.splitlines() if "|" in line]


def _tasks(name: str) -> list[str]:
    """The ids in a record's name. Tasks that never started share one, such as 12_[3-9,11%4]."""
    shared = re.fullmatch(r"(\d+)_\[([\d,-]+)(%\d+)?\]", name)
    if not shared:
        return [name]
    ids = []
    for part in shared[2].split(","):
        ends = [int(end) for end in part.split("-")]
        for task in range(ends[0], ends[-1] + 1):
            ids.append(f"{shared[1]}_{task}")
    return ids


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
    """How long to wait before the next question to Slurm."""
    # Sites ask that the controller be left in peace, so questions thin out as a job ages.
    return min(waited_s / 20, _LONGEST_PAUSE_S)


def follow(job_id: str, log: Path, show: Callable[[str], None]) -> str:
    """Show the job's log as it grows, and return the state in which the job ends."""
    started = time.monotonic()
    next_question = 0.0
    shown_bytes = 0
    known = ""
    while True:
        now = time.monotonic()
        if now >= next_question:
            next_question = now + pause_s(now - started)
            previous = known
            known = state(job_id)
            if known != previous and known in ("PENDING", "RUNNING", "UNKNOWN"):
                show(f"job {job_id} is {known.lower()}")
        if log.exists():
            with log.open("rb") as file:
                file.seek(shown_bytes)
                lines = file.read().split(b"\n")[:-1]
            for line in lines:
                shown_bytes += len(line) + 1
                if not line.startswith(_SUBMITIT_LINES):
                    show(without_control_codes(line.decode(errors="replace")))
        if known in _ENDED or known == HELD:
            return known
        time.sleep(1)
