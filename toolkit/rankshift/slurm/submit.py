"""Turns configs of one shape into a Slurm job, or into an array, through submitit."""

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from rankshift import printing, signals
from rankshift.config import Config
from rankshift.config.job import RanksConfig
from rankshift.config.learning import RolloutConfig
from rankshift.config.loading import load_config
from rankshift.errors import InputError, JobError
from rankshift.launch.task import errors_as_exit_status, run_task
from rankshift.processes import clean_environment, launched_rank
from rankshift.runtime.start import Inputs
from rankshift.slurm import queue, requeue, restart
from rankshift.slurm.request import request, slurm_workers, task_python
from rankshift.storage import files
from rankshift.storage.code import Code
from rankshift.storage.run_folder import RunFolder

# The variables that would win over a script's option, where their name is not the option's.
_VARIABLES = {
    "time": ["TIMELIMIT"],
    "mem": ["MEM_PER_NODE"],
    "array": ["ARRAY_INX"],
    "requeue": ["REQUEUE", "NO_REQUEUE"],
}


class QueueFullError(InputError):
    """The site allows this user no more jobs in the queue."""


class _Executor(submitit.SlurmExecutor):
    """submitit 1.5, able to show its script, and to do so on a machine without Slurm."""

    at_cluster = ""
    """Where sbatch says that it has sent the job, if that is another cluster."""

    def _get_job_id_from_submission_command(self, string: Any) -> str:  # type: ignore[override]
        self.at_cluster = "".join(f"@{c}" for c in re.findall(r"on cluster ([\w.-]+)", str(string)))
        return super()._get_job_id_from_submission_command(string)

    @classmethod
    def affinity(cls) -> int:
        return 1

    def script(self) -> str:
        return self._make_submission_file_text(self._submitit_command_str, "")


class Submission:
    def __init__(
        self, configs: Sequence[Config], home: Path | None = None, parallel: int = 1
    ) -> None:
        """Several configs make an array, whose script and logs go under `home`."""
        self._configs, first = configs, configs[0]
        for config in configs:
            config.check_split(slurm_workers(config))
        home = home or Path(first.output)
        if set(f"{home}") & set("%\\\n") or "\n" in os.getcwd():
            raise InputError("output: Slurm cannot write logs to a path with %, \\ or a line end.")
        self._logs, python = home / "logs/slurm", task_python(first.slurm)
        parameters = request(first)
        no_kill = "no-kill" in parameters["additional_parameters"]
        parameters["setup"].append(restart.shell(python, no_kill, str(self._logs)))
        self._executor = _Executor(self._logs, python=python)
        self._executor.update_parameters(
            **parameters, job_name=f"rankshift-{home.name}", array_parallelism=parallel
        )

    def script(self) -> str:
        return self._executor.script()

    def check(self) -> None:
        """Refuse a request that Slurm can never meet."""
        if not shutil.which("sbatch"):
            raise InputError("sbatch is not on PATH. To run without Slurm, use `rankshift run`.")
        with _as_the_script_says(script := self.script()):
            command = ["sbatch", "--test-only"]
            trial = subprocess.run(command, input=script, capture_output=True, text=True)
        if trial.returncode:
            raise _refusal(trial.stderr)

    def send(self, codes: Sequence[Code]) -> list[str]:
        """Queue a job for each config, with its code as it is now."""
        folders = [RunFolder(config.output) for config in self._configs]
        for folder in folders:
            folder.logs.mkdir(parents=True, exist_ok=True)
            files.remove(folder.failure)
        self._logs.mkdir(parents=True, exist_ok=True)
        values = [config.model_dump() for config in self._configs]
        runs = [partial(run_as_task, hashes=files.known_hashes)] * len(values)
        with _as_the_script_says(self.script()):
            try:
                jobs = self._executor.map_array(_task, runs, values, codes)
            except FailedJobError as error:
                raise _refusal(str(error)) from None
        for folder, job in zip(folders, jobs, strict=True):
            files.write_bytes(folder.job_id, (job.job_id + self._executor.at_cluster).encode())
            files.remove(folder.job_log)
            folder.job_log.symlink_to(os.path.relpath(job.paths.stdout, folder.logs))
        return [job.job_id for job in jobs]


def call_on_a_node(config: Config, function: Callable[..., None], *arguments: Any) -> None:
    """Make one call in a job of one task, with the config's partition and memory, and wait."""
    one = config.slurm.model_copy(
        update={"nodes": 1, "gpus_per_node": min(1, config.slurm.gpus_per_node)}
    )
    config = config.model_copy(
        update={"slurm": one, "ranks": RanksConfig(), "rollout": RolloutConfig()}
    )
    Submission([config]).check()
    executor = _Executor(RunFolder(config.output).logs / "slurm", python=task_python(one))
    executor.update_parameters(**request(config), job_name=f"rankshift-{function.__name__}")
    with _as_the_script_says(executor.script()):
        job = executor.submit(function, *arguments)
    if (
        ending := queue.follow(job.job_id + executor.at_cluster, job.paths.stdout, print)
    ) == "FORGOTTEN":
        ending = "COMPLETED" if job.paths.result_pickle.exists() else ending
    if ending != "COMPLETED":
        raise JobError(f"job {job.job_id} ended as {ending}. Its log is {job.paths.stdout}.")


def plan_memory(config: Config, inputs: Inputs) -> list[str]:
    """Refuse a job that cannot fit on the nodes that it asks for, as far as they are known."""
    from rankshift.models.shape import Shape  # torch takes seconds to import
    from rankshift.preflight.memory_plan import Machine, MemoryPlan

    asked = config.slurm
    has_gpus = asked.gpus_per_node > 0
    gpu_bytes = asked.gpu_memory_gib * 2**30 if has_gpus and asked.gpu_memory_gib else None
    machine = Machine(slurm_workers(config), asked.nodes, has_gpus, gpu_bytes, asked.mem_bytes)
    plan = MemoryPlan(config, Shape.of(inputs.model.folder, config, inputs.frozen), machine)
    plan.check()
    plan.check_warning(asked.warning_delay)
    return plan.lines()


def check_not_queued(folder: RunFolder) -> None:
    if (job_id := folder.read_job_id()) and queue.is_live(job_id):
        raise InputError(
            f"job {job_id} is already queued or running for {folder.root}. "
            f"Wait for it, or run: scancel {job_id.replace('@', ' --clusters=')}"
        )


def wait(config: Config, job_id: str, show: Callable[[str], None]) -> None:
    """Follow a job through all its requeues."""
    folder = RunFolder(config.output)
    ending, summary = (
        queue.follow(folder.read_job_id() or job_id, folder.job_log, show),
        folder.read_summary(),
    )
    if summary and summary["steps"] == config.steps:
        return
    if ending == queue.HELD:
        raise JobError(
            f"Slurm holds job {job_id} after its requeues. Run: scontrol release {job_id}"
        )
    cause = f"Its log is {folder.job_log}. Submit the same config again to resume."
    if folder.failure.exists():
        cause = folder.failure.read_text().rstrip()
        if cause in folder.job_log.read_text(errors="replace"):
            cause = f"Its first cause is above, and in {folder.failure}."
    raise JobError(f"job {job_id} ended as {ending}. {cause}")


def _refusal(stderr: str) -> InputError:
    reasons = [
        line.removeprefix("sbatch: ").removeprefix("error: ") for line in stderr.splitlines()
    ]
    kind = QueueFullError if "MaxSubmit" in stderr else InputError
    return kind(f"Slurm refuses the request: {'; '.join(reasons)}. Check the slurm section.")


@contextmanager
def _as_the_script_says(script: str) -> Iterator[None]:
    """Hide from sbatch an enclosing job's variables, and the user's own that overrule the script.

    submitit's way hides SLURM_CONF too.
    """
    options = [*re.findall(r"(?m)^#SBATCH --([\w-]+)", script), "export", "array", "wait", "error"]
    names = (n for o in options for n in _VARIABLES.get(o, [o.upper().replace("-", "_")]))
    kept = clean_environment().keys() - {f"SBATCH_{name}" for name in names}
    hidden = {name: os.environ.pop(name) for name in os.environ.keys() - kept}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _task(run: Callable[..., None], values: dict[str, Any], code: Code) -> None:
    """What each task runs. Queued jobs hold this name and these arguments, so both must stay."""
    # submitit ignores scancel's SIGTERM, and on SIGUSR2 ends rank 0 behind the others' backs.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, lambda *_: signals.received.add(signal.SIGUSR2))
    run(values, code)


@printing.forgiving()
def run_as_task(values: dict[str, Any], code: Code, hashes: dict[str, str] | None = None) -> None:
    printing.print_log()
    files.known_hashes.update(hashes or {})
    with errors_as_exit_status():
        try:
            run_task(load_config(values), code, partial(requeue.after_stop, values["output"]))
        except InputError as error:
            # `status` looks for the cause here. A folder in use is some other job's.
            if not launched_rank() and not (folder := RunFolder(values["output"])).lock.is_held():
                folder.failure.write_text(f"{error}\n")
            raise
