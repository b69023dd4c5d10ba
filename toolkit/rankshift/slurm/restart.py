"""After srun has failed: start the ranks again inside the allocation, requeue, or stop.

restart.sh runs this module, and starts again if it prints how.
"""

import os
import re
import shlex
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from importlib.resources import files as package_files
from typing import Any

from submitit.core.utils import DelayedSubmission, JobPaths

from rankshift.config.job import SlurmConfig
from rankshift.errors import InputError
from rankshift.printing import log, print_log
from rankshift.processes import FULL_SIZE
from rankshift.slurm import queue, requeue
from rankshift.storage import attempts, files
from rankshift.storage.run_folder import RunFolder

PROBE_S = 15
_SAME_ERRORS, _FAILURES_OF_A_NODE, _FAILURES_WITHOUT_GAIN = 3, 2, 5
# Slurm may send its warning this much early.
_EARLY_S = 60


def shell(python: str, no_kill: bool, *source: str) -> str:
    """The function that takes srun's place. `source` is what `_settings` reads."""
    decide = f'{python} -m rankshift.slurm.restart "$1" {shlex.join(source)}'
    loop = package_files("rankshift.slurm").joinpath("restart.sh").read_text()
    return f"rankshift_no_kill={'1' * no_kill}\nrankshift_decide() {{ {decide}; }}\n{loop}"


def decide(folder: RunFolder, slurm: SlurmConfig, job_id: str, said: str) -> list[str] | None:
    """The nodes to go on with, if any. `said` is what srun has printed."""
    job, lines = queue.ask([job_id])[job_id], attempts.read(folder)
    if job.state not in ("RUNNING", "UNKNOWN") or folder.summary.exists():
        return None
    if lines and lines[-1]["event"] == "stopped":
        requeue.after_crash(folder, job_id, slurm.retries)
        return None
    failed_at, before = time.time(), _expand(os.environ["SLURM_JOB_NODELIST"])
    held = _expand(job.nodes) or before
    with ThreadPoolExecutor(64) as threads:
        nodes = [n for n, is_up in zip(held, threads.map(_answers, held), strict=True) if is_up]
    # None answers where srun cannot be called, as inside a container.
    lost = [node for node in before if node not in nodes] if nodes else []
    cause = f"{', '.join(lost)} stopped answering.\n" if lost else _cause(folder, said)
    has_gained = bool(lines) and lines[-1]["event"] == "start" and attempts.has_gained(folder)
    blamed = re.search(r"rank \d+ on (\S+)", cause)
    facts = {"job": job_id, "node": blamed and blamed[1], "has_gained": has_gained}
    attempts.note_failure(folder, cause, failed_at, **facts, allocation=_allocation())
    files.write_bytes(folder.failure, cause.encode())
    failures = [line for line in attempts.read(folder) if line.get("job") == job_id]
    failures = [line for line in failures if line["event"] == "failed"]
    if not lost and _is_repeated(failures):
        log.info(f"the same error has come {_SAME_ERRORS} times at one step, so the run stops")
        return None
    least = min(slurm.min_nodes or _full()[0], _full()[0])
    if lost and len(nodes) < least:
        log.info(f"{cause.strip()} Too few nodes are left (slurm.min_nodes is {least}).")
        requeue.now(folder, job_id, "requeued")
        return None
    here = [line for line in failures if line["allocation"] == _allocation()]
    is_hopeless = [not line["has_gained"] for line in here[-_FAILURES_WITHOUT_GAIN:]]
    if not (nodes and slurm.retries) or sum(is_hopeless) == _FAILURES_WITHOUT_GAIN:
        requeue.after_crash(folder, job_id, slurm.retries)
        return None
    # The warning comes once, and may have come while no rank was there to hear it.
    if job.seconds_left < slurm.warning_delay + _EARLY_S:
        requeue.after_warning(folder)
        return None
    for node, count in Counter(line["node"] for line in here).most_common():
        if count >= _FAILURES_OF_A_NODE and node in nodes and len(nodes) > least:
            nodes.remove(node)
            log.info(f"{node} has failed {count} times, and is left out")
    files.remove(folder.failure)
    log.info(
        f"{cause.splitlines()[0]}\nstarting again on {len(nodes)} nodes, to resume after "
        f"{folder.saved_steps()} steps"
    )
    return nodes


def _allocation() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", "0"))


def _full() -> tuple[int, int]:
    """The nodes and tasks that the allocation began with."""
    nodes = os.environ["SLURM_JOB_NUM_NODES"]
    tasks = int(os.environ.get("SLURM_NTASKS_PER_NODE", "1")) * int(nodes)
    now = f"{nodes} {os.environ.get('SLURM_NTASKS', tasks)}"
    first, second = map(int, os.environ.get(FULL_SIZE, now).split())
    return first, second


def _expand(nodes: str) -> list[str]:
    return _run("scontrol", "show", "hostnames", nodes).split() if nodes else []


def _answers(node: str) -> bool:
    alone = "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--overlap", "--mpi=none"
    return "up" in _run("srun", *alone, f"--nodelist={node}", "echo", "up")


def _run(*command: str) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=PROBE_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout


def _cause(folder: RunFolder, said: str) -> str:
    ending = re.search(r"srun: error: (\S+): tasks? (\d+)\S*: (.*)", said)
    if ending and not folder.failure.exists():
        return f"rank {ending[2]} on {ending[1]} ended without a word: {ending[3]}.\n"
    return attempts.read_cause(folder)


def _is_repeated(failures: list[dict[str, Any]]) -> bool:
    """Whichever rank met the error, and whatever numbers are in it."""
    last = failures[-_SAME_ERRORS:]
    texts = (line["cause"].strip().splitlines()[-1] for line in last)
    kinds = {re.sub(r"rank \d+( on \S+)?|0x\w+|\d+", "", text) for text in texts}
    return len(last) == _SAME_ERRORS and len(kinds) == len({line["step"] for line in last}) == 1


def _as_shell(nodes: list[str]) -> str:
    all_nodes, all_tasks = _full()
    count, names = len(nodes), ",".join(nodes)
    tasks = all_tasks if count == all_nodes else max(1, all_tasks // all_nodes) * count
    values = {FULL_SIZE: f"{all_nodes} {all_tasks}"}
    values |= dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), names)
    values |= dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), str(count))
    values |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), str(tasks))
    # Before Slurm 23.02.3, the dead step's cores stay marked as used.
    options = ["--overlap", f"--nodelist={names}", f"--nodes={count}", f"--ntasks={tasks}"]
    return (
        f"export {shlex.join(f'{name}={value}' for name, value in values.items())}\n"
        f"unset SLURM_TASKS_PER_NODE SLURM_JOB_CPUS_PER_NODE\nagain=({shlex.join(options)})"
    )


def _settings(job_id: str, place: str, slurm: str | None = None) -> tuple[RunFolder, SlurmConfig]:
    """From the folder of a submission, or from a run's folder and its `slurm` section as JSON."""
    if slurm:
        return RunFolder(place), SlurmConfig.model_validate_json(slurm)
    values = DelayedSubmission.load(JobPaths(place, job_id).submitted_pickle).args[1]
    return RunFolder(values["output"]), SlurmConfig(**values["slurm"])


if __name__ == "__main__":
    status, *source = sys.argv[1:]
    if (job := requeue.own_job_id()) and int(status) != InputError.exit_status:
        with redirect_stdout(sys.stderr):
            print_log()
            left = decide(*_settings(job, *source), job, sys.stdin.buffer.read().decode("latin-1"))
        print(_as_shell(left) if left else "")
