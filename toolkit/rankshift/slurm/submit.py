"""Turns configs of one shape into a Slurm job, or into an array, through submitit."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from rankshift.config import Config
from rankshift.config.private import keep_secrets
from rankshift.errors import InputError, JobError
from rankshift.hub.start import Inputs
from rankshift.preflight.check import CheckedRun
from rankshift.preflight.fewer_ranks import for_one_task
from rankshift.preflight.splitting import Split
from rankshift.preflight.supervised import as_job
from rankshift.printing import fit_to_show
from rankshift.slurm import queue, queued, restart, status, variables
from rankshift.slurm.request import request, slurm_workers, task_python
from rankshift.storage import attempts, files
from rankshift.storage.code import Code
from rankshift.storage.run_folder import RunFolder

# The variables that would win over a script's option, where their name is not the option's.
_VARIABLES = {
    "time": ["TIMELIMIT"],
    "mem": ["MEM_PER_NODE"],
    "array": ["ARRAY_INX"],
    "requeue": ["REQUEUE", "NO_REQUEUE"],
}
# What submitit and Slurm write in logs/slurm/ that may hold a config's values.
_PRIVATE_FILES = ("*.pkl", "*_submission.sh", ".submission_file_*.sh", "*_log.out")


class QueueFullError(InputError):
    """The site allows this user no more jobs in the queue."""


class _Executor(submitit.SlurmExecutor):
    """Extends submitit 1.5's executor to show its script, even on a machine without Slurm."""

    at_cluster = ""
    """The suffix `@CLUSTER` for the job's id, if sbatch has sent it to another cluster."""

    def _get_job_id_from_submission_command(self, string: Any) -> str:  # type: ignore[override]
        clusters = re.findall(r"on cluster ([\w.-]+)", str(string))
        self.at_cluster = "".join(f"@{cluster}" for cluster in clusters)
        return super()._get_job_id_from_submission_command(string)

    @classmethod
    def affinity(cls) -> int:
        return 1

    def script(self) -> str:
        return self._make_submission_file_text(self._submitit_command_str, "")


class Submission:
    """One call of sbatch: a job for one config, or an array for several."""

    def __init__(
        self, configs: Sequence[Config], home: Path | None = None, parallel: int = 1
    ) -> None:
        """An array's script and logs go under `home`, and `parallel` of its jobs run at once."""
        self._configs = configs
        first = configs[0]
        for config in configs:
            keep_secrets(config)
            config.check_split(slurm_workers(config))
        home = home or Path(first.output)
        if set(f"{home}") & set("%\\\n") or "\n" in os.getcwd():
            raise InputError("output: Slurm cannot write logs to a path with %, \\ or a line end.")
        self._logs = home / "logs/slurm"
        python = task_python(first.slurm)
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
        script = self.script()
        with _as_the_script_says(script):
            command = ["sbatch", "--test-only"]
            trial = subprocess.run(command, input=script, capture_output=True, text=True)
        if trial.returncode:
            raise _refusal(trial.stderr)

    def send(self, codes: Sequence[Code]) -> list[str]:
        """Queue a job for each config, with its code as it is now."""
        folders = [RunFolder(config.output) for config in self._configs]
        for folder in folders:
            _check_nothing_is_in_the_way(folder)
        values = [config.model_dump() for config in self._configs]
        hashes = [files.known_hashes] * len(values)
        with _private(self._logs), _as_the_script_says(self.script()):
            for folder in folders:
                folder.logs.mkdir(parents=True, exist_ok=True)
                files.remove(folder.failure)
            try:
                jobs = self._executor.map_array(queued.train, values, codes, hashes)
            except FailedJobError as error:
                raise _refusal(str(error)) from None
        for folder, job in zip(folders, jobs, strict=True):
            files.write_bytes(folder.job_id, (job.job_id + self._executor.at_cluster).encode())
            folder.job_log.unlink(missing_ok=True)
            folder.job_log.symlink_to(os.path.relpath(job.paths.stdout, folder.logs))
        return [job.job_id for job in jobs]


def call_on_a_node(config: Config, function: Callable[..., None], *arguments: Any) -> None:
    """Make one call in a job of one task, with the config's partition and memory, and wait."""
    config = for_one_task(config)
    Submission([config]).check()
    logs = RunFolder(config.output).logs / "slurm"
    executor = _Executor(logs, python=task_python(config.slurm))
    executor.update_parameters(**request(config), job_name=f"rankshift-{function.__name__}")
    with _private(logs), _as_the_script_says(executor.script()):
        job = executor.submit(queued.call, function, *arguments)
    ending = queue.follow(job.job_id + executor.at_cluster, job.paths.stdout, print)
    if ending == "FORGOTTEN" and job.paths.result_pickle.exists():
        ending = "COMPLETED"
    if ending != "COMPLETED":
        raise JobError(f"job {job.job_id} ended as {ending}. Its log is {job.paths.stdout}.")


def check_request(config: Config) -> None:
    """Refuse a config for which no batch script can be written. Slurm is not asked."""
    Submission([config])


def check_can_queue(config: Config) -> None:
    """Refuse a run that is in the queue already, or whose request Slurm can never meet."""
    check_not_queued(RunFolder(config.output))
    Submission([config]).check()


def check_not_queued(folder: RunFolder) -> None:
    """Refuse a folder whose job is queued or running."""
    (job,) = status.jobs_of([folder])
    if job and job.is_live:
        raise InputError(
            f"job {job.id} is already queued or running for {folder.root}. "
            f"Wait for it, or run: scancel {job.id.replace('@', ' --clusters=')}"
        )


def check_fits(run: CheckedRun) -> None:
    """Refuse a run that lacks memory or disk, before it is queued. The job checks again."""
    from rankshift.models.shape import Shape  # torch takes seconds to import
    from rankshift.preflight.disk_plan import DiskPlan

    plan_memory(run.config, run.inputs, run.kept_split)
    shape = Shape.of(run.inputs.model.folder, run.config, run.inputs.frozen)
    config = as_job(run.config, run.inputs)
    DiskPlan(config, shape, has_gpus=config.slurm.gpus_per_node > 0).check()


def plan_memory(config: Config, inputs: Inputs, kept_split: Split | None = None) -> list[str]:
    """Return the memory plan's lines, or refuse a job that cannot fit the nodes it asks for."""
    from rankshift.models.shape import Shape  # torch takes seconds to import
    from rankshift.preflight import live_processes
    from rankshift.preflight.memory_parts import Machine
    from rankshift.preflight.memory_plan import MemoryPlan

    config = as_job(config, inputs)
    asked = config.slurm
    has_gpus = asked.gpus_per_node > 0
    gpu_bytes = asked.gpu_memory_gib * 2**30 if has_gpus and asked.gpu_memory_gib else None
    machine = Machine(slurm_workers(config), asked.nodes, has_gpus, gpu_bytes, asked.mem_bytes)
    shape = Shape.of(inputs.model.folder, config, inputs.frozen, inputs.image_tokens)
    environments = live_processes.count(config, inputs.eval_data)
    plan = MemoryPlan(config, shape, machine, environments, kept_split)
    plan.check()
    plan.check_warning(asked.warning_delay)
    return plan.lines()


def wait(config: Config, job_id: str, show: Callable[[str], None]) -> None:
    """Follow a job through all its requeues."""
    folder = RunFolder(config.output)
    ending = queue.follow(folder.read_job_id() or job_id, folder.job_log, show)
    summary = folder.read_summary()
    if summary and summary["steps"] == config.steps:
        return
    if ending == queue.HELD:
        raise JobError(queue.how_to_release(job_id))
    cause = (attempts.recorded_cause(folder) or "").rstrip()
    if not cause:
        cause = f"Its log is {folder.job_log}. Submit the same config again to resume."
    elif cause in status.read_job_log(folder):
        cause = f"Its first cause is above, and in {folder.failure}."
    raise JobError(f"job {job_id} ended as {ending}. {cause}")


def _check_nothing_is_in_the_way(folder: RunFolder) -> None:
    """Refuse a folder in which a submission would replace a file that rankshift did not write."""
    folder.check_writable()
    if not re.fullmatch(r"(\d+(_\d+)?(@\S+)?)?", folder.read_job_id() or ""):
        raise InputError(f"{folder.job_id} names no job, and would be replaced. Move it away.")
    link = folder.job_log
    is_ours = link.is_symlink() and link.readlink().match("slurm/*_log.out")
    if os.path.lexists(link) and not is_ours:
        raise InputError(
            f"{link} is not rankshift's link to a job's log, and would be replaced. Move it away."
        )


@contextmanager
def _private(logs: Path) -> Iterator[None]:
    """Keep the scripts, pickles and logs in this folder from other users: they may hold secrets.

    A umask would not do, since sbatch hands it on to the job, whose results are for sharing.
    """
    try:
        logs.mkdir(mode=0o700, parents=True, exist_ok=True)
        logs.chmod(0o700)
    except OSError as error:
        raise InputError(f"cannot make {logs} a private folder: {error.strerror}.") from None
    try:
        yield
    finally:
        for pattern in _PRIVATE_FILES:
            for path in logs.glob(pattern):
                # Another submission may be renaming its files.
                with suppress(FileNotFoundError):
                    if not path.is_symlink():
                        path.chmod(0o600)


def _refusal(stderr: str) -> InputError:
    reasons = [
        line.removeprefix("sbatch: ").removeprefix("error: ") for line in stderr.splitlines()
    ]
    kind = QueueFullError if "MaxSubmit" in stderr else InputError
    # sbatch quotes an option that it does not like.
    said = fit_to_show("; ".join(reasons))
    return kind(f"Slurm refuses the request: {said}. Check the slurm section.")


@contextmanager
def _as_the_script_says(script: str) -> Iterator[None]:
    """Hide from sbatch an enclosing job's variables, and the user's own that overrule the script.

    submitit's way hides SLURM_CONF, and the user's other settings for Slurm, too.
    """
    options = re.findall(r"(?m)^#SBATCH --([\w-]+)", script)
    options += ["export", "array", "wait", "error"]
    overruling = set()
    for option in options:
        for name in _VARIABLES.get(option, [option.upper().replace("-", "_")]):
            overruling |= {f"SBATCH_{name}", f"SLURM_{name}"}
    kept = variables.for_a_new_job().keys() - overruling
    hidden = {name: os.environ.pop(name) for name in os.environ.keys() - kept}
    try:
        yield
    finally:
        os.environ.update(hidden)
