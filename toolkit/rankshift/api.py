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
from rankshift.preflight.check import Purpose, check_run
from rankshift.printing import log
from rankshift.processes import launched_tasks
from rankshift.slurm import requeue
from rankshift.slurm import submit as slurm
from rankshift.storage import parent
from rankshift.storage.code import Code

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
def run_with(config: Config, code: Code, inputs: Inputs | None = None) -> dict[str, Any]:
    """Train here, with frozen `code` in place of its files, and any `inputs` already checked."""
    printing.print_log()
    if launched_tasks():
        return run_task(config, code, partial(requeue.after_stop, config.output))
    checked = check_run(config, code, Purpose.RUN, _check_named_workers, inputs)
    if checked is None:
        return conclude(config)
    workers = local.local_workers(checked.config)
    checked.config.check_split(workers)
    try:
        with console.display() as show:
            local.launch(checked, workers, show)
    except StoppedError as stop:
        requeue.after_stop(config.output, stop)
        raise
    return conclude(config)


def _check_named_workers(config: Config) -> None:
    """Refuse a bad split at once if the config names its workers. Counting GPUs takes seconds."""
    if config.ranks.workers != "auto":
        config.check_split(config.ranks.workers)


@printing.forgiving()
def submit_with(config: Config, code: Code, wait: bool = True) -> str | None:
    """Queue the run on Slurm, with frozen `code` in place of its files."""
    printing.print_log()
    checked = check_run(config, code, Purpose.SUBMIT, slurm.check_can_queue)
    if checked is None:
        conclude(config)
        return None
    slurm.check_fits(checked)
    parent.keep(checked.config)
    (job_id,) = slurm.Submission([checked.config]).send([checked.inputs.code])
    log.info("submitted job %s. It writes to %s", job_id, config.output)
    if wait:
        with console.display() as show:
            slurm.wait(checked.config, job_id, show)
    return job_id


def batch_script(config: Config) -> str:
    """Return the script that `submit` would hand to sbatch, with the memory plan as a comment."""
    checked = check_run(config, {}, Purpose.DRY_RUN, slurm.check_request)
    assert checked
    script = slurm.Submission([checked.config]).script()
    plan = slurm.plan_memory(checked.config, checked.inputs, checked.kept_split)
    comments = [f"# {line}" for line in plan]
    return "\n".join([script, "", *comments])
