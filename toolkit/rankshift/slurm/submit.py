"""Turns a config into a Slurm job, through submitit."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from rankshift.config import Config
from rankshift.errors import InputError, JobError
from rankshift.processes import clean_environment
from rankshift.runtime import mpi_library
from rankshift.slurm import queue
from rankshift.storage import files
from rankshift.storage.run_folder import RunFolder

# Enough for the worker, the CPU's part of the update, and reward helpers.
_CPUS_PER_GPU = 4


def slurm_workers(config: Config) -> int:
    """One rank for each GPU. Without GPUs, `workers` ranks share the nodes."""
    slurm, workers = config.slurm, config.ranks.workers
    gpus = slurm.nodes * slurm.gpus_per_node
    if workers == "auto":
        return gpus or slurm.nodes
    if gpus and workers != gpus:
        raise InputError(
            f"ranks.workers is {workers}, and the job asks for {gpus} GPUs, each of which gets a "
            "rank. Set ranks.workers=auto, or slurm.gpus_per_node=0 for CPU ranks."
        )
    if workers < slurm.nodes:
        raise InputError(f"ranks.workers is {workers}, too few for slurm.nodes={slurm.nodes}.")
    return workers


class _Executor(submitit.SlurmExecutor):
    """submitit 1.5, able to show its script, and to do so on a machine without Slurm."""

    @classmethod
    def affinity(cls) -> int:
        return 1

    def script(self) -> str:
        return self._make_submission_file_text(self._submitit_command_str, "")


class Submission:
    def __init__(self, config: Config) -> None:
        self._config, self._folder = config, RunFolder(config.output)
        self._last_job = self._folder.logs / "slurm-job-id"
        if set(config.output) & set("%\\\n"):
            raise InputError("output: Slurm cannot write logs to a path with %, \\ or a line end.")
        python = f"{shlex.quote(sys.executable)} -P"
        self._executor = _Executor(self._folder.logs / "slurm", python=python)
        self._executor.update_parameters(**_request(config))

    def script(self) -> str:
        return self._executor.script()

    def send(self, run: Callable[[dict[str, Any]], None]) -> str:
        """Queue a job whose tasks each call `run` with the config, and return its id."""
        files.remove(self._folder.failure)
        with _outside_any_job():
            try:
                self._executor.folder.mkdir(parents=True, exist_ok=True)
                job = self._executor.submit(_task, run, self._config.model_dump())
            except FailedJobError as error:
                raise _refusal(str(error)) from None
        files.write_bytes(self._last_job, job.job_id.encode())
        return job.job_id

    def check(self) -> None:
        """Refuse a second live job, and a request that Slurm can never meet."""
        if not shutil.which("sbatch"):
            raise InputError("sbatch is not on PATH. To run without Slurm, use `rankshift run`.")
        if self._last_job.exists() and queue.is_live(job_id := self._last_job.read_text()):
            raise InputError(
                f"job {job_id} is already queued or running for {self._folder.root}. "
                f"Wait for it, or run: scancel {job_id}"
            )
        trial = subprocess.run(
            ["sbatch", "--test-only"],
            input=self.script(),
            capture_output=True,
            text=True,
            env=clean_environment(),
        )
        if trial.returncode:
            raise _refusal(trial.stderr)

    def wait(self, job_id: str, show: Callable[[str], None]) -> None:
        logs = self._folder.logs / "slurm"
        ending = queue.follow(job_id, logs / f"{job_id}_0_log.out", show)
        summary = self._folder.read_summary()
        if not summary or summary["steps"] != self._config.steps:
            raise JobError(f"job {job_id} ended as {ending}. {self._cause(job_id, logs)}")

    def _cause(self, job_id: str, logs: Path) -> str:
        if not self._folder.failure.exists():
            return f"Its logs are in {logs}. Submit the same config again to resume."
        cause = self._folder.failure.read_text().rstrip()
        if cause in (logs / f"{job_id}_0_log.out").read_text(errors="replace"):
            return f"Its first cause is above, and in {self._folder.failure}."
        return cause


def _refusal(stderr: str) -> InputError:
    reasons = [
        line.removeprefix("sbatch: ").removeprefix("error: ") for line in stderr.splitlines()
    ]
    return InputError(f"Slurm refuses the request: {'; '.join(reasons)}. Check the slurm section.")


def _request(config: Config) -> dict[str, Any]:
    slurm, threads = config.slurm, config.ranks.threads
    cpus = slurm.cpus_per_task
    if cpus == "auto":
        cpus = threads if threads != "auto" else _CPUS_PER_GPU if slurm.gpus_per_node else 1
    mpi = (
        mpi_library.srun_plugin(mpi_library.library_version()) if slurm.mpi == "auto" else slurm.mpi
    )
    # submitit takes the time only in minutes, and counts tasks only by the node.
    extra: dict[str, Any] = {"time": slurm.time, "chdir": os.getcwd()}
    if not slurm.gpus_per_node:
        extra["ntasks"] = slurm_workers(config)
    request = {
        "job_name": f"rankshift-{Path(config.output).name}",
        "nodes": slurm.nodes,
        # Binding a GPU to each task can break NCCL, so ranks choose by their number on the node.
        "gpus_per_node": slurm.gpus_per_node or None,
        "ntasks_per_node": slurm.gpus_per_node or None,
        "cpus_per_task": cpus,
        **slurm.model_dump(include={"partition", "account", "qos", "constraint", "mem"}),
        "stderr_to_stdout": True,
        "additional_parameters": extra,
        "setup": [] if slurm.gpus_per_node else ["export CUDA_VISIBLE_DEVICES="],
        # Slurm 22.05's srun does not inherit the CPU count, and outlives a killed rank unasked.
        "srun_args": [f"--mpi={mpi}", f"--cpus-per-task={cpus}", "--kill-on-bad-exit=1"],
    }
    # submitit's default key is refused by sites that track such keys.
    return {key: value for key, value in request.items() if value is not None} | {"wckey": None}


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """Hide an enclosing job's variables from sbatch. submitit's own way hides SLURM_CONF too."""
    hidden = {name: os.environ.pop(name) for name in os.environ.keys() - clean_environment().keys()}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _task(run: Callable[[dict[str, Any]], None], values: dict[str, Any]) -> None:
    """What each task of the job runs."""
    # submitit ignores scancel's SIGTERM, and on SIGUSR2 ends rank 0 behind the others' backs.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    run(values)
