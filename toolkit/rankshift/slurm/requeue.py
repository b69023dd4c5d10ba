"""Sends a job back to the queue: after its time-limit warning, and when restarts cannot help.

The batch scripts of release 0.1.0 run this module when srun has failed.
"""

import os
import signal
import subprocess
import sys

from submitit.core.utils import DelayedSubmission, JobPaths

from rankshift.errors import StoppedError, first_line
from rankshift.printing import log, print_log
from rankshift.slurm import queue
from rankshift.storage import attempts, files
from rankshift.storage.run_folder import RunFolder


def own_job_id() -> str | None:
    # An array's last task has the whole array's number, and requeueing that would restart all.
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
    return os.environ.get("SLURM_JOB_ID")


def after_stop(output: str, stop: StoppedError) -> None:
    if stop.by == signal.SIGUSR2:
        after_warning(RunFolder(output))


def after_warning(folder: RunFolder) -> None:
    if not (job_id := own_job_id()):
        return
    if attempts.has_gained(folder):
        now(folder, job_id, "requeued")
    else:
        log.warning("the job gained no step in its time, so it is not requeued. Raise slurm.time.")


def after_crash(folder: RunFolder, job_id: str, retries: int) -> None:
    lines = attempts.read(folder)
    last = lines[-1]["event"] if lines else None
    # A preemption's grace time, or a node that comes back, sends TERM to a job that stays RUNNING.
    was_pushed_out = last == "stopped" and lines[-1]["signal"] == "SIGTERM"
    # After any other event, this attempt has stopped in good order, or none has ever begun.
    if not (last in ("start", "failed", "requeued") or was_pushed_out) or folder.summary.exists():
        return
    used = sum(line["event"] == "retried" and line["job"] == job_id for line in lines)
    # An attempt that fails before its start has the gain of the one before it, once.
    if not (attempts.has_gained(folder) or was_pushed_out):
        log.info("the job failed without gaining a step, so it is not tried again")
    elif used >= retries:
        log.info("the job has used its %d retries (slurm.retries)", retries)
    else:
        now(folder, job_id, "retried")


def now(folder: RunFolder, job_id: str, event: str) -> None:
    # scontrol would also bring back a job that has just been cancelled.
    if queue.state(job_id) not in ("RUNNING", "UNKNOWN"):
        return
    cause = folder.failure.read_text() if folder.failure.exists() else None
    earlier = attempts.read(folder)
    attempts.note(folder, event, job=job_id, cause=cause)
    log.info("requeueing job %s, to resume after %d steps", job_id, folder.saved_steps())
    try:
        subprocess.run(["scontrol", "requeue", job_id], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        files.write_lines(folder.attempts, earlier)
        reason = getattr(error, "stderr", "").strip() or first_line(error)
        log.warning("Slurm does not requeue it (%s). Submit the same config again.", reason)


if __name__ == "__main__":
    print_log()
    if job := own_job_id():
        values = DelayedSubmission.load(JobPaths(sys.argv[1], job).submitted_pickle).args[1]
        after_crash(RunFolder(values["output"]), job, values["slurm"]["retries"])
