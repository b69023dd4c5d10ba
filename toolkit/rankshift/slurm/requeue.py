"""Sends a job back to the queue: after its time-limit warning, and when restarts cannot help."""

import signal
import subprocess
from collections.abc import Sequence

from rankshift.errors import StoppedError, first_line
from rankshift.printing import log
from rankshift.processes import own_job_id
from rankshift.slurm import queue
from rankshift.storage import attempts, files
from rankshift.storage.run_folder import RunFolder

_TRIES_OF_OTHER_NODES = 3


def after_stop(output: str, stop: StoppedError) -> None:
    if stop.by == signal.SIGUSR2:
        after_warning(RunFolder(output))


def after_warning(folder: RunFolder) -> None:
    """Requeue a job that has had its time-limit warning, if it has gained a step."""
    job_id = own_job_id()
    if not job_id:
        return
    if attempts.has_gained(folder):
        now(folder, job_id, "requeued")
    else:
        log.warning("the job gained no step in its time, so it is not requeued. Raise slurm.time.")


def after_crash(folder: RunFolder, job_id: str, retries: int) -> None:
    """Requeue a job that has failed or was pushed out, if that may help and retries are left."""
    lines = attempts.read(folder)
    last = lines[-1]["event"] if lines else None
    # A preemption's grace time, or a node that comes back, sends TERM to a job that stays RUNNING.
    was_pushed_out = last == "stopped" and lines[-1]["signal"] == "SIGTERM"
    # After any other event, this attempt has stopped in good order, or none has ever begun.
    was_cut_short = last in ("start", "failed", "requeued") or was_pushed_out
    if not was_cut_short:
        return
    retried = [line for line in lines if line["event"] == "retried" and line["job"] == job_id]
    # An attempt that fails before its start has the gain of the one before it, once.
    if not (attempts.has_gained(folder) or was_pushed_out):
        log.info("the job failed without gaining a step, so it is not tried again")
    elif len(retried) >= retries:
        log.info("the job has used its %d retries (slurm.retries)", retries)
    else:
        now(folder, job_id, "retried")


def for_other_nodes(folder: RunFolder, job_id: str, broken: Sequence[str]) -> None:
    """Requeue a job that cannot go on where it is, unless that has not helped several times."""
    saved = folder.saved_steps()
    ours = [line for line in attempts.read(folder) if line.get("job") == job_id]
    requeues = [line for line in ours if line["event"] == "requeued" and line["cause"]]
    in_vain = [line for line in requeues if line["checkpoint"] == saved]
    if len(in_vain) >= _TRIES_OF_OTHER_NODES:
        log.info(f"{_TRIES_OF_OTHER_NODES} requeues have saved no step, so the run stops")
        return
    is_requeued = now(folder, job_id, "requeued")
    if is_requeued and broken:
        _exclude(job_id, broken)


def now(folder: RunFolder, job_id: str, event: str) -> bool:
    """Requeue the job, and return whether Slurm has done so."""
    # scontrol would also bring back a job that has just been cancelled.
    if queue.state(job_id) not in ("RUNNING", "UNKNOWN"):
        return False
    earlier = attempts.read(folder)
    saved = folder.saved_steps()
    attempts.note(
        folder, event, job=job_id, cause=attempts.recorded_cause(folder), checkpoint=saved
    )
    log.info("requeueing job %s, to resume after %d steps", job_id, saved)
    refusal = _scontrol("requeue", job_id)
    if refusal:
        files.write_lines(folder.attempts, earlier)
        log.warning("Slurm does not requeue it (%s). Submit the same config again.", refusal)
    return refusal is None


def _exclude(job_id: str, nodes: Sequence[str]) -> None:
    """Keep the job off these nodes. Slurm allows this only while the job waits."""
    names = ",".join(nodes)
    together = ",".join(filter(None, [queue.excluded_nodes(job_id), names]))
    refusal = _scontrol("update", f"JobId={job_id}", f"ExcNodeList={together}")
    if refusal:
        log.warning("Slurm does not keep the job off %s (%s).", names, refusal)
    else:
        log.info("the job will not get %s again", names)


def _scontrol(*arguments: str) -> str | None:
    """Run the command, and return why it has failed, if it has."""
    try:
        subprocess.run(["scontrol", *arguments], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        return getattr(error, "stderr", "").strip() or first_line(error)
    return None
