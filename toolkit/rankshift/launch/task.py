"""One task of a job, from its first line to its exit status, whichever launcher started it."""

import gc
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rankshift import signals
from rankshift.config import Config
from rankshift.errors import InputError, JobError, StoppedError
from rankshift.hub.start import Inputs
from rankshift.launch import node
from rankshift.preflight.inputs import check_inputs
from rankshift.printing import fit_to_show, log
from rankshift.processes import (
    FULL_SIZE,
    die_with_parent,
    is_restart,
    launched_rank,
    launched_tasks,
)
from rankshift.storage.code import Code
from rankshift.storage.run_folder import RunFolder

OWN_LAUNCH = "RANKSHIFT_OWN_LAUNCH"
"""Under our launcher, the folder through which it speaks with its ranks. Their output is theirs."""


def _for_those_left(config: Config) -> Config:
    """A split that names its trainers keeps its proportions on fewer nodes."""
    ranks, cell, now = config.ranks, config.rollout.tensor_parallel, launched_tasks() or 1
    if not (full := os.environ.get(FULL_SIZE)) or (before := int(full.split()[1])) == now:
        return config

    def scaled(trainers: int) -> int:
        return max(1, trainers * now // before // cell) * cell

    changes = {
        "workers": "auto",
        "trainers": ranks.trainers and scaled(ranks.trainers),
        "script": ranks.script and list(map(scaled, ranks.script)),
    }
    if ranks.policy == "static" and now == cell:
        # One cell cannot be split.
        changes |= {"policy": "elastic", "trainers": None}
    return config.model_copy(update={"ranks": ranks.model_copy(update=changes)})


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """For importing torch and transformers, a seventh of which goes to collections in vain."""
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
    def inputs(claimed: Config) -> Inputs:
        if private:
            return pickle.loads(Path(private, "inputs").read_bytes())
        return check_inputs(claimed, code)

    if private := os.environ.get(OWN_LAUNCH):
        die_with_parent()
    node.prepare()
    with signals.handled(signals.received.add):
        with _no_garbage_collection():
            from rankshift.launch.claim import join

        summary = join(_for_those_left(config), inputs, after_stop, is_restart())
    return summary if private or launched_rank() else conclude(config)


@contextmanager
def errors_as_exit_status() -> Iterator[None]:
    """End the process with one message for the whole job, and no traceback."""
    try:
        yield
    except (InputError, JobError) as error:
        private, is_stop = os.environ.get(OWN_LAUNCH), isinstance(error, StoppedError)
        if private and is_stop:
            # Our launcher finds the stop in the run folder.
            return
        if launched_tasks() and launched_rank():
            # Rank 0 has the same error. A launcher would kill it unheard if this rank left first.
            time.sleep(3)
        elif private:
            Path(private, "refusal").write_bytes(pickle.dumps(error))
        else:
            kind = "stopped" if is_stop else "error"
            print(f"{kind}: {fit_to_show(str(error))}", file=sys.stderr, flush=True)
        sys.exit(error.exit_status)


def conclude(config: Config) -> dict[str, Any]:
    folder = RunFolder(config.output)
    summary, metrics = folder.read_summary(), folder.read_metrics()
    assert summary is not None
    rewards = [line["reward"] for line in metrics if line["reward"] is not None]
    (log.info if summary["steps"] else log.debug)(
        f"finished {summary['steps']} steps in {summary['wall_seconds']:.0f} s: "
        + (f"reward {rewards[0]:.2f} -> {rewards[-1]:.2f}, " if rewards else "")
        + f"{summary['resizes']} role changes, ranks {summary['busy_fraction']:.0%} busy"
    )
    log.info("results are in %s", folder.root)
    return summary
