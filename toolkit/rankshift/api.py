"""`run` and `submit`, for Python callers and for the command line."""

import logging
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rankshift import printing
from rankshift.config import Config
from rankshift.config_file import ConfigSource, load_config
from rankshift.errors import InputError, JobError, StoppedError
from rankshift.processes import die_with_parent, launched_rank, launched_tasks
from rankshift.report import progress
from rankshift.rollout.frozen import Code
from rankshift.runtime import launch, node, preflight, signals
from rankshift.slurm import requeue
from rankshift.slurm import submit as slurm
from rankshift.slurm.request import slurm_workers
from rankshift.storage.run_folder import RunFolder

__all__ = ["Config", "load_config", "run", "submit"]
log = logging.getLogger("rankshift")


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
def run_with(config: Config, code: Code) -> dict[str, Any]:
    """`code` stands in for the files that it was frozen from."""
    progress.print_log()
    if launched_tasks():
        return _join(config, code)
    if not preflight.is_finished(config):
        if config.ranks.workers != "auto":
            config.ranks.check_split(config.ranks.workers)
        inputs = preflight.check_inputs(config, code)
        workers = launch.local_workers(config)
        config.ranks.check_split(workers)
        try:
            with progress.display() as show:
                launch.launch(config, inputs, workers, show)
        except StoppedError as stop:
            _after_stop(config, stop)
            raise
    return _conclude(config)


@printing.forgiving()
def submit_with(config: Config, code: Code, wait: bool) -> str | None:
    progress.print_log()
    if preflight.is_finished(config):
        _conclude(config)
        return None
    slurm.check_not_queued(RunFolder(config.output))
    (submission := slurm.Submission([config])).check()
    plan_memory(config, inputs := preflight.check_inputs(config, code, keep_rows=False))
    (job_id,) = submission.send(run_as_task, [inputs.code])
    log.info("submitted job %s. It writes to %s", job_id, config.output)
    if wait:
        with progress.display() as show:
            slurm.wait(config, job_id, show)
    return job_id


def batch_script(config: Config) -> str:
    """The script that `submit` would hand to sbatch, with the memory plan as a comment."""
    script = slurm.Submission([config]).script()
    plan = plan_memory(config, preflight.check_inputs(config, with_weights=False, keep_rows=False))
    return "\n".join([script, "", *(f"# {line}" for line in plan)])


def plan_memory(config: Config, inputs: preflight.Inputs) -> list[str]:
    """Refuse a job that cannot fit on the nodes that it asks for, as far as they are known."""
    from rankshift.models.shape import Shape  # torch takes seconds to import
    from rankshift.runtime.memory_plan import Machine, MemoryPlan

    asked = config.slurm
    has_gpus = asked.gpus_per_node > 0
    gpu_bytes = asked.gpu_memory_gib * 2**30 if has_gpus and asked.gpu_memory_gib else None
    machine = Machine(slurm_workers(config), asked.nodes, has_gpus, gpu_bytes, asked.mem_bytes)
    plan = MemoryPlan(config, Shape.of(inputs.model, config), machine)
    plan.check()
    plan.check_warning(asked.warning_delay)
    return plan.lines()


@printing.forgiving()
def run_as_task(values: dict[str, Any], code: Code) -> None:
    """What each task of a submitted job does."""
    progress.print_log()
    with errors_as_exit_status():
        try:
            _join(load_config(values), code)
        except InputError as error:
            # `status` looks for the cause here. A folder in use is some other job's.
            if not launched_rank() and not (folder := RunFolder(values["output"])).is_in_use():
                folder.failure.write_text(f"{error}\n")
            raise


@contextmanager
def errors_as_exit_status() -> Iterator[None]:
    """End the process with one message for the whole job, and no traceback."""
    try:
        yield
    except (InputError, JobError) as error:
        is_ours, is_stop = launch.OWN_LAUNCH in os.environ, isinstance(error, StoppedError)
        if is_ours and is_stop:
            # Our launcher finds the stop in the run folder.
            return
        if launched_tasks() and launched_rank():
            # Rank 0 has the same error. A launcher would kill it unheard if this rank left first.
            time.sleep(3)
        else:
            label = "stopped" if is_stop else "refused" if is_ours else "error"
            print(f"{label}: {error}", file=sys.stderr, flush=True)
        sys.exit(error.exit_status)


def _join(config: Config, code: Code) -> dict[str, Any]:
    if is_ours := launch.OWN_LAUNCH in os.environ:
        die_with_parent()
    node.prepare()
    with signals.handled(signals.received.add):
        from rankshift.runtime.job import join  # importing this starts MPI

        summary = join(
            config,
            check_inputs=lambda: launch.checked_inputs() or preflight.check_inputs(config, code),
            after_stop=lambda stop: _after_stop(config, stop),
        )
    return summary if is_ours or launched_rank() else _conclude(config)


def _after_stop(config: Config, stop: StoppedError) -> None:
    if stop.by == signal.SIGUSR2:
        requeue.after_warning(RunFolder(config.output))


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
