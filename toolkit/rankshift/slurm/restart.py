"""After srun has failed: start the ranks again inside the allocation, requeue, or stop.

restart.sh runs this module, and starts again if it prints how.
"""

import json
import re
import shlex
import sys
import time
from collections import Counter
from contextlib import redirect_stdout
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

from submitit.core.utils import DelayedSubmission, JobPaths

from rankshift import processes
from rankshift.config.job import SlurmConfig
from rankshift.errors import InputError, JobError
from rankshift.launch import gpus
from rankshift.printing import log, print_log
from rankshift.slurm import allocation, queue, queued, requeue, variables
from rankshift.storage import attempts, files
from rankshift.storage.run_folder import RunFolder

_SAME_ERRORS = 3
_FAILURES_OF_A_NODE = 2
_FAILURES_WITHOUT_GAIN = 5
# Slurm may send its warning this much early.
_EARLY_S = 60
_GOES_ON = ("RUNNING", "UNKNOWN")

Line = dict[str, Any]


def shell(python: str, no_kill: bool, *source: str) -> str:
    """The shell function that takes srun's place. `source` is what `_settings` reads."""
    decide = f'{python} -m rankshift.slurm.restart "$1" {shlex.join(source)}'
    lines = [
        queued.version_line(),
        f"rankshift_no_kill={'1' if no_kill else ''}",
        f"rankshift_shape={shlex.quote(variables.SHAPE)}",
        f"rankshift_decide() {{ {decide}; }}",
        package_files("rankshift.slurm").joinpath("restart.sh").read_text(),
    ]
    return "\n".join(lines)


def decide(
    folder: RunFolder, slurm: SlurmConfig, job_id: str, said: str, is_refusal: bool = False
) -> allocation.Step | None:
    """The step to go on with, if any. `said` is what srun has printed.

    In a refusal the ranks have found their input or their nodes unfit, and have not begun.
    """
    cause = _cause(folder, said, is_refusal)
    if is_refusal and not _may_pass_elsewhere(folder, cause):
        return None
    job = queue.ask([job_id])[job_id]
    if job.state not in _GOES_ON or _has_nothing_left_to_do(folder, job_id):
        return None
    lines = attempts.read(folder)
    if lines and lines[-1]["event"] == "stopped" and not is_refusal:
        requeue.after_crash(folder, job_id, slurm.retries)
        return None
    # The ranks may have died before they found that the folder is someone else's.
    folder.check_writable()
    failed_at = time.time()
    found = allocation.probe(job)
    lost = _lost(found)
    if lost:
        cause = f"{', '.join(lost)} stopped answering.\n"
    failures = _note_failure(folder, job_id, cause, failed_at)
    here = [line for line in failures if line["allocation"] == processes.requeue_count()]
    broken = _broken_nodes(here)
    nodes = [node for node in found.answering if node not in broken]
    all_nodes, _ = allocation.full_size()
    least = min(slurm.min_nodes or all_nodes, all_nodes)

    is_a_nodes_fault = bool(lost or gpus.bad_nodes(cause))
    if is_a_nodes_fault and len(nodes) < least:
        log.info(f"{cause.strip()} Too few nodes are left (slurm.min_nodes is {least}).")
        requeue.for_other_nodes(folder, job_id, broken)
        return None
    if is_refusal and not is_a_nodes_fault:
        log.info(f"the restart was refused: {cause.strip()}")
        requeue.for_other_nodes(folder, job_id, broken)
        return None
    if not is_a_nodes_fault and _is_repeated(failures):
        log.info(f"the same error has come {_SAME_ERRORS} times at one step, so the run stops")
        return None
    if not nodes or not slurm.retries or _is_hopeless(here):
        requeue.after_crash(folder, job_id, slurm.retries)
        return None
    # The warning comes once, and may have come while no rank was there to hear it.
    if job.seconds_left < slurm.warning_delay + _EARLY_S:
        requeue.after_warning(folder)
        return None

    for node in gpus.bad_nodes(cause):
        log.info(f"{node} has lost a GPU, and is left out")
    nodes = _without_the_unreliable(nodes, here, least)
    files.remove(folder.failure)
    gist = cause.strip().splitlines()[0]
    saved = folder.saved_steps()
    log.info(f"{gist}\nstarting again on {len(nodes)} nodes, to resume after {saved} steps")
    return allocation.Step(nodes, allocation.needs_overlap(found))


def _has_nothing_left_to_do(folder: RunFolder, job_id: str) -> bool:
    """A finished run is submitted only for more work, which shows once the job has the folder."""
    is_yet_to_begin = _was_submitted_for(folder, job_id) and folder.lock.last_job() != job_id
    return folder.is_finished() and not is_yet_to_begin


def _was_submitted_for(folder: RunFolder, job_id: str) -> bool:
    submitted, _, _cluster = (folder.read_job_id() or "").partition("@")
    return submitted == job_id


def _broken_nodes(failures: list[Line]) -> list[str]:
    """The nodes that have lost a GPU in these failures."""
    broken: set[str] = set()
    for line in failures:
        broken.update(gpus.bad_nodes(line["cause"]))
    return sorted(broken)


def _may_pass_elsewhere(folder: RunFolder, refusal: str) -> bool:
    """Whether other nodes may help: these are broken, or this very input has passed before."""
    if folder.lock.is_held_by_another_job():
        return False
    return bool(gpus.bad_nodes(refusal)) or processes.is_restart()


def _cause(folder: RunFolder, said: str, is_refusal: bool) -> str:
    # In a user's own script, a refusal is only printed.
    refusal = re.search(r"(?m)^(?: *\d+: )?error: (.+)", said)
    if is_refusal and refusal:
        return f"{refusal[1]}\n"
    ending = re.search(r"srun: error: (\S+): tasks? (\d+)\S*: (.*)", said)
    if ending and not attempts.recorded_cause(folder):
        return f"rank {ending[2]} on {ending[1]} ended without a word: {ending[3]}.\n"
    return attempts.read_cause(folder)


def _lost(found: allocation.Nodes) -> list[str]:
    """The nodes of the last step that no longer answer."""
    # No node answers where srun cannot be called, as inside a container.
    if not found.answering:
        return []
    return [node for node in allocation.in_the_last_step() if node not in found.answering]


def _note_failure(folder: RunFolder, job_id: str, cause: str, at: float) -> list[Line]:
    """Record this failure, and return all of this job's."""
    lines = attempts.read(folder)
    has_gained = bool(lines) and lines[-1]["event"] == "start" and attempts.has_gained(folder)
    blamed = re.search(r"rank \d+ on (\S+)", cause)
    folder.logs.mkdir(parents=True, exist_ok=True)
    attempts.note_failure(
        folder,
        cause,
        at,
        job=job_id,
        node=blamed[1] if blamed else None,
        has_gained=has_gained,
        allocation=processes.requeue_count(),
    )
    files.write_bytes(folder.failure, cause.encode())
    ours = [line for line in attempts.read(folder) if line.get("job") == job_id]
    return [line for line in ours if line["event"] == "failed"]


def _is_repeated(failures: list[Line]) -> bool:
    """Whether one error keeps coming at one step, on whichever rank and with whatever numbers."""
    last = failures[-_SAME_ERRORS:]
    texts = (line["cause"].strip().rpartition("\n")[2] for line in last)
    kinds = {re.sub(r"rank \d+( on \S+)?|0x\w+|\d+", "", text) for text in texts}
    steps = {line["step"] for line in last}
    return len(last) == _SAME_ERRORS and len(kinds) == 1 and len(steps) == 1


def _is_hopeless(failures: list[Line]) -> bool:
    last = failures[-_FAILURES_WITHOUT_GAIN:]
    return len(last) == _FAILURES_WITHOUT_GAIN and not any(line["has_gained"] for line in last)


def _without_the_unreliable(nodes: list[str], failures: list[Line], least: int) -> list[str]:
    """Leave out the nodes whose ranks keep failing, as far as they can be spared."""
    kept = list(nodes)
    for node, count in Counter(line["node"] for line in failures).most_common():
        if count >= _FAILURES_OF_A_NODE and node in kept and len(kept) > least:
            kept.remove(node)
            log.info(f"{node} has failed {count} times, and is left out")
    return kept


def _settings(job_id: str, place: str, slurm: str | None = None) -> tuple[RunFolder, SlurmConfig]:
    """The run's folder and its `slurm` settings.

    `place` is a submission's folder or, if `slurm` gives some keys as JSON, the run's own.
    """
    if slurm:
        return RunFolder(place), SlurmConfig.model_construct(**json.loads(slurm))
    values = DelayedSubmission.load(JobPaths(place, job_id).submitted_pickle).args[0]
    return RunFolder(values["output"]), SlurmConfig.model_construct(**values["slurm"])


def _stop_another_versions_job(job_id: str, logs: Path, error: InputError) -> None:
    """Record the refusal of a job that another version of rankshift has submitted.

    Its pickle may not load here. So its run is found by the job's id, near its logs/slurm/.
    """
    if queue.state(job_id) not in _GOES_ON:
        return
    home = logs.parent.parent
    for folder in map(RunFolder, [home, *home.glob("*")]):
        if _was_submitted_for(folder, job_id):
            queued.record_refusal(folder, error)


def _next_step(job_id: str, status: int, source: list[str]) -> allocation.Step | None:
    try:
        queued.check_version()
    except InputError as error:
        if len(source) == 1:
            _stop_another_versions_job(job_id, Path(source[0]), error)
        raise
    folder, slurm = _settings(job_id, *source)
    said = sys.stdin.buffer.read().decode(errors="replace")
    return decide(folder, slurm, job_id, said, is_refusal=status == InputError.exit_status)


def main(status: int, source: list[str]) -> None:
    job_id = processes.own_job_id()
    if job_id is None:
        return
    try:
        with redirect_stdout(sys.stderr):
            print_log()
            step = _next_step(job_id, status, source)
    except (InputError, JobError) as error:
        sys.exit(f"error: {error}")
    if step:
        print(step.as_shell())


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
