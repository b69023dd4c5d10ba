"""`run` and `submit`, for Python callers and for the command line."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rankshift.config import Config
from rankshift.config_file import ConfigSource, load_config
from rankshift.errors import InputError, JobError
from rankshift.processes import die_with_parent, launched_rank, launched_tasks
from rankshift.report import progress
from rankshift.runtime import launch, preflight
from rankshift.slurm.submit import Submission, slurm_workers
from rankshift.storage.run_folder import RunFolder

__all__ = ["Config", "load_config", "run", "submit"]
log = logging.getLogger("rankshift")


def run(config: ConfigSource) -> dict[str, Any]:
    """Train here, or resume, and return the run's summary.

    `config` is a YAML file's path, a mapping or a Config. Under `srun` or `mpiexec` every task
    calls this and becomes a rank. Anywhere else it starts its own ranks.
    """
    config = load_config(config)
    progress.print_log()
    if launched_tasks():
        return _join(config)
    if not preflight.is_finished(config):
        if config.ranks.workers != "auto":
            config.ranks.check_split(config.ranks.workers)
        inputs = preflight.check_inputs(config)
        workers = launch.local_workers(config)
        config.ranks.check_split(workers)
        with progress.display() as show:
            launch.launch(config, inputs, workers, show)
    return _conclude(config)


def submit(config: ConfigSource, *, wait: bool = False) -> str | None:
    """Queue the run on Slurm and return the job's id, or None when the run is already finished."""
    config = load_config(config)
    progress.print_log()
    if preflight.is_finished(config):
        _conclude(config)
        return None
    submission = _plan_submission(config)
    submission.check()
    _plan_memory(config, preflight.check_inputs(config))
    job_id = submission.send(_run_as_task)
    log.info("submitted job %s. It writes to %s", job_id, config.output)
    if wait:
        with progress.display() as show:
            submission.wait(job_id, show)
    return job_id


def batch_script(config: Config) -> str:
    """The script that `submit` would hand to sbatch, with the memory plan as a comment."""
    submission = _plan_submission(config)
    plan = _plan_memory(config, preflight.check_inputs(config, with_weights=False))
    comment = "".join(f"# {line}\n" for line in plan)
    return submission.script().replace("\n\n# command", f"\n\n{comment}\n# command", 1)


@contextmanager
def errors_as_exit_status() -> Iterator[None]:
    """End the process with one message for the whole job, and no traceback."""
    try:
        yield
    except (InputError, JobError) as error:
        if launched_tasks() and launched_rank():
            # Rank 0 has the same error. A launcher would kill it unheard if this rank left first.
            time.sleep(3)
        else:
            label = "refused" if launch.OWN_LAUNCH in os.environ else "error"
            print(f"{label}: {error}", file=sys.stderr, flush=True)
        sys.exit(error.exit_status)


def _plan_submission(config: Config) -> Submission:
    config.ranks.check_split(slurm_workers(config))
    return Submission(config)


def _plan_memory(config: Config, inputs: preflight.Inputs) -> list[str]:
    """Refuse a job that cannot fit on the nodes that it asks for, as far as they are known."""
    from rankshift.models.shape import Shape  # torch takes seconds to import
    from rankshift.runtime.memory_plan import Machine, MemoryPlan

    slurm = config.slurm
    has_gpus = slurm.gpus_per_node > 0
    gpu_bytes = slurm.gpu_memory_gib * 2**30 if has_gpus and slurm.gpu_memory_gib else None
    machine = Machine(slurm_workers(config), slurm.nodes, has_gpus, gpu_bytes, slurm.mem_bytes)
    plan = MemoryPlan(config, Shape.read(inputs.model), machine)
    plan.check()
    return plan.lines()


def _join(config: Config) -> dict[str, Any]:
    if is_ours := launch.OWN_LAUNCH in os.environ:
        die_with_parent()
    # Huge pages for large tensors. torch reads this once, at its first allocation.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from rankshift.runtime.job import join  # importing this starts MPI

    summary = join(config, launch.checked_inputs())
    return summary if is_ours or launched_rank() else _conclude(config)


def _run_as_task(values: dict[str, Any]) -> None:
    progress.print_log()
    with errors_as_exit_status():
        _join(load_config(values))


def _conclude(config: Config) -> dict[str, Any]:
    folder = RunFolder(config.output)
    summary, metrics = folder.read_summary(), folder.read_metrics()
    assert summary is not None
    rewards = [line["reward"] for line in metrics if line["reward"] is not None]
    log.info(
        f"finished {summary['steps']} steps in {summary['wall_seconds']:.0f} s: "
        + (f"reward {rewards[0]:.2f} -> {rewards[-1]:.2f}, " if rewards else "")
        + f"{summary['resizes']} role changes, ranks {summary['busy_fraction']:.0%} busy"
    )
    log.info("results are in %s", folder.root)
    return summary
