"""`run` and `submit`, for Python callers and for the command line."""

from functools import partial
from typing import Any

from rankshift import console, printing
from rankshift.config import Config
from rankshift.config.loading import ConfigSource, load_config
from rankshift.errors import StoppedError
from rankshift.hub.start import Inputs
from rankshift.launch import local
from rankshift.launch.task import conclude, run_task
from rankshift.preflight.inputs import check_disk, check_inputs
from rankshift.preflight.resume import Resume
from rankshift.preflight.settings import as_it_runs
from rankshift.preflight.settle import settle
from rankshift.printing import log
from rankshift.processes import launched_tasks
from rankshift.slurm import requeue
from rankshift.slurm import submit as slurm
from rankshift.storage import parent
from rankshift.storage.code import Code
from rankshift.storage.run_folder import RunFolder

__all__ = ["Config", "load_config", "run", "submit"]


def run(config: ConfigSource) -> dict[str, Any]:
    """Train here, or resume, and return the run's summary.

    `config` is a YAML file's path, a mapping or a Config. Under `srun` or `mpiexec` every task
    calls this and becomes a rank. Anywhere else it starts its own ranks.
    """
    return run_with(load_config(config), {})


def submit(config: ConfigSource, *, wait: bool = False) -> str | None:
    """Queue the run on Slurm and return the job's id, or None when the run is already finished."""
    return submit_with(load_config(config), {}, wait)


@printing.forgiving()
def run_with(config: Config, code: Code, checked: Inputs | None = None) -> dict[str, Any]:
    """`code` stands in for the files that it was frozen from."""
    printing.print_log()
    if launched_tasks():
        return run_task(config, code, partial(requeue.after_stop, config.output))
    resume = Resume(config)
    if not resume.is_finished():
        config = as_it_runs(resume.config)
        if config.ranks.workers != "auto":
            config.check_split(config.ranks.workers)
        inputs = checked or check_inputs(config, code)
        config = settle(config, inputs).config
        workers = local.local_workers(config)
        config.check_split(workers)
        try:
            with console.display() as show:
                local.launch(config, inputs, workers, show)
        except StoppedError as stop:
            requeue.after_stop(config.output, stop)
            raise
    return conclude(config)


@printing.forgiving()
def submit_with(config: Config, code: Code, wait: bool = True) -> str | None:
    printing.print_log()
    resume = Resume(config)
    if resume.is_finished():
        conclude(config)
        return None
    config = as_it_runs(resume.config)
    slurm.check_not_queued(RunFolder(config.output))
    slurm.Submission([config]).check()
    inputs = check_inputs(config, code, keep_rows=False)
    config = settle(config, inputs).config
    slurm.plan_memory(config, inputs)
    check_disk(config, inputs)
    parent.keep(config)
    (job_id,) = slurm.Submission([config]).send([inputs.code])
    log.info("submitted job %s. It writes to %s", job_id, config.output)
    if wait:
        with console.display() as show:
            slurm.wait(config, job_id, show)
    return job_id


def batch_script(config: Config) -> str:
    """The script that `submit` would hand to sbatch, with the memory plan as a comment."""
    resume = Resume(config)
    resume.check_settings()
    config = resume.config
    script = slurm.Submission([config]).script()
    inputs = check_inputs(config, with_weights=False, keep_rows=False)
    plan = slurm.plan_memory(settle(config, inputs).config, inputs)
    return "\n".join([script, "", *(f"# {line}" for line in plan)])
