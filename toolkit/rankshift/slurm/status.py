"""Where a run stands, from its folder and from Slurm where there is one."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from statistics import median
from typing import Any

from rankshift.errors import InputError
from rankshift.report.failures import failures_of, useful_share
from rankshift.slurm import queue
from rankshift.storage import attempts
from rankshift.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Status:
    state: str
    """queued, running, finished, stopped, failed or missing."""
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

    def text(self) -> str:
        lines = {
            "state": self.state + (f" (job {self.job} is {self.slurm_state})" if self.job else "")
        }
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
        lines |= {"first cause": self.cause or "", "to go on": self._remedy}
        return "\n".join(f"{name:16}{value}" for name, value in lines.items() if value)

    @property
    def _remedy(self) -> str:
        if self.slurm_state == queue.HELD:
            return f"Slurm holds the job after its requeues. Run: scontrol release {self.job}"
        return "submit or run the same config again" if self.state == "stopped" else ""


def of_run(root: Path) -> Status:
    folder = RunFolder(root)
    if not (folder.read_manifest() or folder.read_job_id()):
        raise InputError(f"{root} is not a run folder: no job has been submitted or run for it.")
    return of_many([folder])[0]


def of_many(folders: list[RunFolder]) -> list[Status]:
    ids = [folder.read_job_id() or "" for folder in folders]
    jobs = queue.ask(list(filter(None, ids)))
    return [_describe(folder, jobs.get(at)) for folder, at in zip(folders, ids, strict=True)]


def _describe(folder: RunFolder, job: queue.Job | None) -> Status:
    manifest, metrics, lines = folder.read_manifest(), folder.read_metrics(), attempts.read(folder)
    # What the folder says about an earlier job must not be taken for this one's fate.
    submitted_at = folder.job_id.stat().st_mtime if job else 0
    events = [line["event"] for line in lines if line["time"] >= submitted_at - 1]
    state = _state(folder, job, events[-1] if events else None)
    steps = manifest["config"]["steps"] if manifest else None
    step_s = median(line["step_time"] for line in metrics[-10:]) if metrics else None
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
        restarts=max(0, sum(line["event"] == "start" for line in lines) - 1),
        cause=_cause(folder) if state == "failed" else None,
        failures=failures_of(folder),
        useful_share=useful_share(folder, is_running=state == "running"),
    )


def _state(folder: RunFolder, job: queue.Job | None, last_event: str | None) -> str:
    if job and job.state == queue.HELD:
        return "stopped"
    if job and job.is_live:
        return "running" if job.state in ("RUNNING", "COMPLETING") else "queued"
    if folder.lock.is_held():
        return "running"
    if folder.summary.exists() and not folder.failure.exists():
        return "finished"
    was_cancelled = job and job.state == "CANCELLED"
    if not folder.failure.exists() and (last_event == "stopped" or was_cancelled):
        return "stopped"
    return "failed" if job or folder.manifest.exists() else "missing"


def _cause(folder: RunFolder) -> str:
    if folder.failure.exists():
        return folder.failure.read_text().rstrip()
    log = folder.job_log.read_text(errors="replace") if folder.job_log.exists() else ""
    # Of the last attempt, which submitit's first line opens.
    lines = log.rpartition(" - Starting with ")[2].splitlines()
    errors = [line for line in lines if "error" in line.lower()] or lines[-1:]
    said = f" The job's log says: {errors[0]}" if errors else ""
    return f"no rank said why. One may have been killed, for memory or with its node.{said}"
