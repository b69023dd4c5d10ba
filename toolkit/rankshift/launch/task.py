"""One task of a job, from its first line to its exit status, whichever launcher started it."""

import gc
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rankshift import signals
from rankshift.config import Config
from rankshift.errors import InputError, JobError, StoppedError
from rankshift.launch import node
from rankshift.launch.handoff import Handoff
from rankshift.printing import fit_to_show, log
from rankshift.processes import die_with_parent, launched_rank, launched_tasks
from rankshift.storage.code import Code
from rankshift.storage.run_folder import RunFolder


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pause the collector, which wastes a seventh of the time to import torch and transformers."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # This moves the new objects to the oldest generation, without walking them.
        gc.freeze()
        gc.unfreeze()
        if was_enabled:
            gc.enable()


def run_task(
    config: Config, code: Code, after_stop: Callable[[StoppedError], None]
) -> dict[str, Any]:
    """Be one rank of the run, and return its summary. Rank 0 calls `after_stop` after a signal."""
    handoff = Handoff.from_launcher()
    if handoff:
        die_with_parent()
    node.prepare()
    with signals.handled(signals.received.add):
        with _no_garbage_collection():
            from rankshift.launch.join import join

        summary = join(config, code, after_stop)
    if handoff:
        handoff.mark_finished()
    if handoff or launched_rank():
        return summary
    return conclude(config)


@contextmanager
def errors_as_exit_status() -> Iterator[None]:
    """End the process with one message for the whole job, and no traceback."""
    try:
        yield
    except (InputError, JobError) as error:
        handoff = Handoff.from_launcher()
        is_stop = isinstance(error, StoppedError)
        if handoff and is_stop:
            # Our launcher finds the stop in the run folder.
            return
        if launched_tasks() and launched_rank():
            # Rank 0 has the same error. A launcher would kill it unheard if this rank left first.
            time.sleep(3)
        elif handoff:
            handoff.write_refusal(error)
        else:
            kind = "stopped" if is_stop else "error"
            print(f"{kind}: {fit_to_show(str(error))}", file=sys.stderr, flush=True)
        sys.exit(error.exit_status)


def conclude(config: Config) -> dict[str, Any]:
    """Log how a finished run went, and return its summary."""
    folder = RunFolder(config.output)
    summary = folder.read_summary()
    metrics = folder.read_metrics()
    assert summary is not None
    rewards = [line["reward"] for line in metrics if line.get("reward") is not None]
    message = f"finished {summary['steps']} steps in {summary['wall_seconds']:.0f} s: "
    if rewards:
        message += f"reward {rewards[0]:.2f} -> {rewards[-1]:.2f}, "
    losses = [line["loss"] for line in metrics if line["loss"] is not None]
    if losses and config.is_supervised:
        message += f"loss {losses[0]:.2f} -> {losses[-1]:.2f}, "
    message += f"{summary['resizes']} role changes, ranks {summary['busy_fraction']:.0%} busy"
    if summary["steps"]:
        log.info(message)
    else:
        log.debug(message)
    log.info("results are in %s", folder.root)
    return summary
