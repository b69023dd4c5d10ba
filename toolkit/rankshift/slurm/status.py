"""Where a run stands, from its folder and from Slurm where there is one."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from statistics import median
from typing import Any

from rankshift.errors import InputError
from rankshift.printing import fit_to_show
from rankshift.processes import batch_job_id
from rankshift.report.failures import failures_of, useful_share
from rankshift.report.findings import Finding
from rankshift.report.verdict import verdict_on
from rankshift.slurm import queue
from rankshift.storage import attempts
from rankshift.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Status:
    state: str
    """One of queued, running, finished, stopped, failed and missing."""
    job: str | None
    slurm_state: str | None
    job_time_left: str | None
    step: int
    steps: int | None
    saved_step: int
    estimated_seconds_left: float | None
    device: str | None
    device_hours: float
    restarts: int
    cause: str | None
    failures: list[dict[str, Any]]
    useful_share: float | None
    findings: list[Finding]

    def text(self) -> str:
        """A line for each fact that has a value."""
        lines = {"state": self.state}
        if self.job:
            lines["state"] += f" (job {self.job} is {self.slurm_state})"
        if self.steps:
            lines["step"] = f"{self.step} of {self.steps}, saved at {self.saved_step}"
        left = []
        if self.estimated_seconds_left:
            left.append(f"about {timedelta(seconds=round(self.estimated_seconds_left))} of work")
        if self.job_time_left:
            left.append(f"{self.job_time_left} of the job's limit")
        lines["time left"] = ", ".join(left)
        if self.device:
            used = "CPU rank-hours" if self.device == "cpu" else "GPU-hours"
            lines[used] = f"{self.device_hours:.2f}"
        lines["useful time"] = f"{self.useful_share:.0%}" if self.useful_share else ""
        lines["restarts"] = str(self.restarts or "")
        for number, failure in enumerate(self.failures, 1):
            cost = "after {step} steps, cost {lost_steps} of them and {seconds:.0f} s: {cause}"
            lines[f"failure {number}"] = cost.format(**failure)
        lines["first cause"] = self.cause or ""
        lines["to go on"] = self._remedy
        text = "\n".join(f"{name:16}{value}" for name, value in lines.items() if value)
        said = [f"{'warning: ' * each.is_alarm}{each.sentence}" for each in self.findings]
        return fit_to_show("\n".join([text, *said]))

    def line(self, name: str) -> str:
        """The run's line in its sweep's overview."""
        dated = "".join(f"  [{each.short}]" for each in self.findings if each.since is not None)
        return f"{self.state:10}{self.step:6} of {self.steps or '?':<6} {name}{dated}"

    @property
    def _remedy(self) -> str:
        if self.slurm_state == queue.HELD:
            return queue.how_to_release(str(self.job))
        return "submit or run the same config again" if self.state == "stopped" else ""


def of_run(root: Path) -> Status:
    folder = RunFolder(root)
    if not (folder.read_manifest() or folder.read_job_id()):
        raise InputError(f"{root} is not a run folder: no job has been submitted or run for it.")
    return of_many([folder])[0]


def of_many(folders: list[RunFolder]) -> list[Status]:
    jobs = jobs_of(folders)
    return [_describe(folder, job) for folder, job in zip(folders, jobs, strict=True)]


def jobs_of(folders: list[RunFolder]) -> list[queue.Job | None]:
    """For each run, the job last submitted for it, or that of a user's script which is at work."""
    submitted = [folder.read_job_id() or "" for folder in folders]
    holders = [folder.lock.last_job() or "" for folder in folders]
    known = queue.ask([job_id for job_id in submitted + holders if job_id])
    jobs = []
    for folder, submitted_id, holder_id in zip(folders, submitted, holders, strict=True):
        job = known.get(submitted_id)
        holder = known.get(holder_id)
        is_taken_over = holder and not (job and job.is_live) and _is_at_work(holder, folder)
        jobs.append(holder if is_taken_over else job)
    return jobs


def read_job_log(folder: RunFolder) -> str:
    """The submitted job's output, or nothing. Only its owner can read it."""
    try:
        return folder.job_log.read_text(errors="replace")
    except OSError:
        return ""


def _is_at_work(job: queue.Job, folder: RunFolder) -> bool:
    """Whether a job that has held the folder goes on with it. Its script may have other work."""
    if not job.is_live or job.state == "UNKNOWN" or job.id == batch_job_id():
        return False
    if folder.lock.is_held():
        return True
    if folder.is_finished():
        return False
    if job.state not in ("RUNNING", "COMPLETING"):
        return True
    lines = attempts.read(folder)
    has_stopped = bool(lines) and lines[-1]["event"] == "stopped"
    return not folder.failure.exists() and not has_stopped


def _describe(folder: RunFolder, job: queue.Job | None) -> Status:
    manifest = folder.read_manifest()
    metrics = folder.read_metrics()
    lines = attempts.read(folder)
    # What the folder says about an earlier job must not be taken for this one's fate.
    submitted_at = folder.job_id.stat().st_mtime if job and folder.job_id.exists() else 0
    events = [line["event"] for line in lines if line["time"] >= submitted_at - 1]
    state = _state(folder, job, events[-1] if events else None)
    steps = manifest["config"]["steps"] if manifest else None
    step_s = median(line["step_time"] for line in metrics[-10:]) if metrics else None
    starts = [line for line in lines if line["event"] == "start"]
    return Status(
        state=state,
        job=job.id if job else None,
        slurm_state=job.state if job else None,
        job_time_left=job.time_left if job and job.state == "RUNNING" else None,
        step=len(metrics),
        steps=steps,
        saved_step=folder.saved_steps(),
        estimated_seconds_left=(steps - len(metrics)) * step_s if steps and step_s else None,
        device=manifest["hardware"]["device"] if manifest else None,
        device_hours=attempts.rank_seconds(folder, is_running=state == "running") / 3600,
        restarts=max(0, len(starts) - 1),
        cause=_cause(folder) if state == "failed" else None,
        failures=failures_of(folder),
        useful_share=useful_share(folder, is_running=state == "running"),
        findings=verdict_on(folder, metrics),
    )


def _state(folder: RunFolder, job: queue.Job | None, last_event: str | None) -> str:
    if job and job.state == queue.HELD:
        return "stopped"
    if job and job.is_live:
        return "running" if job.state in ("RUNNING", "COMPLETING") else "queued"
    if folder.lock.is_held():
        return "running"
    if folder.is_finished() and not folder.failure.exists():
        return "finished"
    was_cancelled = job and job.state == "CANCELLED"
    if not folder.failure.exists() and (last_event == "stopped" or was_cancelled):
        return "stopped"
    return "failed" if job or folder.manifest.exists() else "missing"


def _cause(folder: RunFolder) -> str:
    cause = attempts.recorded_cause(folder)
    if cause:
        return cause.rstrip()
    log = read_job_log(folder)
    # Only the last attempt's lines count. submitit's first line opens each attempt.
    lines = log.rpartition(" - Starting with ")[2].splitlines()
    errors = [line for line in lines if "error" in line.lower()] or lines[-1:]
    said = f" The job's log says: {errors[0]}" if errors else ""
    return f"no rank said why. One may have been killed, for memory or with its node.{said}"
