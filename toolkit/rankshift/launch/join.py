"""The ranks join, hear from rank 0 whether they may start, and run the job.

Importing this module starts MPI.
"""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import transformers

from rankshift import sandbox, signals
from rankshift.comm.failure import Failures
from rankshift.comm.world import World
from rankshift.config import Config
from rankshift.config.private import with_variables
from rankshift.device import Device
from rankshift.errors import InputError, JobError, StoppedError
from rankshift.hub.start import Start
from rankshift.launch import gpus as node_gpus
from rankshift.launch.claim import claim
from rankshift.storage import attempts
from rankshift.storage.code import Code
from rankshift.storage.run_folder import RunFolder
from rankshift.worker.job import Job


def join(config: Config, code: Code, after_stop: Callable[[StoppedError], None]) -> dict[str, Any]:
    """Run the job as one of a launcher's ranks. All return its summary, or raise the same error.

    Rank 0 alone calls `after_stop`.
    """
    transformers.logging.disable_progress_bar()
    with closing(World()) as world, ExitStack() as resources:
        device = Device(world.node.rank, config.ranks.per_gpu)
        start = _agree_on_start(config, code, world, device, resources)
        # Only rank 0 knows the new folder of an evaluation or of a reproduction.
        folder = RunFolder(start.config.output if start else config.output)
        stop = None
        if start:
            failures = Failures(folder.failure, world)
            with failures.end_the_job():
                resources.enter_context(sandbox.configured(start.config.sandbox))
                # Preflight has tried it on rank 0's node alone.
                if start.config.uses_sandbox and world.rank and not world.node.rank:
                    sandbox.current().check()
                # Each rank reads its own variables, so that no file or message has their values.
                job = Job(with_variables(start.config), world, device, failures, start, resources)
                stop = job.run(signals.received)
                if stop and world.rank == 0:
                    attempts.note(folder, "stopped", signal=stop.by.name, steps=stop.steps)
                    after_stop(stop)
        summary = world.broadcast(folder.read_summary() if world.rank == 0 else None)
    signals.received.clear()
    if stop:
        raise stop
    return summary


def _agree_on_start(
    config: Config, code: Code, world: World, device: Device, resources: ExitStack
) -> Start | None:
    """Share what rank 0 has decided: a start, None for a finished run, or a refusal to raise."""
    verdict: Start | InputError | JobError | None = None
    # The folder is not ours yet, so a failure here leaves no record in it.
    with Failures(None, world).end_the_job():
        gpus = world.gather(node_gpus.identify(device))
        if world.rank == 0:
            try:
                verdict = claim(config, code, world, device, gpus, resources)
            except (InputError, JobError) as error:
                verdict = error
            # Rank 0 keeps the original, which holds the file of rows open.
            world.broadcast(verdict)
        else:
            verdict = world.broadcast(None)
    if isinstance(verdict, InputError | JobError):
        raise verdict
    return verdict
