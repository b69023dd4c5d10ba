"""Rank 0 makes sure that the job may start, and then takes the run folder."""

import logging
import platform
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mpi4py import MPI

from rankshift.comm.cell import check_places
from rankshift.comm.world import World
from rankshift.config import Config
from rankshift.device import Device
from rankshift.errors import InputError
from rankshift.hub.start import Start
from rankshift.launch import gpus as node_gpus
from rankshift.launch.handoff import Handoff
from rankshift.preflight import libraries
from rankshift.preflight.check import CheckedRun, Purpose, check_run
from rankshift.preflight.fewer_ranks import for_remaining_ranks
from rankshift.preflight.settle import warn_of_idle_steps
from rankshift.preflight.start_plan import plan_start
from rankshift.printing import log
from rankshift.processes import is_restart
from rankshift.storage import attempts, files, parent
from rankshift.storage.code import Code
from rankshift.storage.code import write as write_code
from rankshift.storage.run_folder import RunFolder


def claim(
    config: Config,
    code: Code,
    world: World,
    device: Device,
    gpus: list[str | None],
    resources: ExitStack,
) -> Start | None:
    """Take the run folder for as long as `resources` last. Returns None if the run is finished.

    `gpus` names each rank's GPU, if it has one.
    """
    run = _checked_run(config, code, world, gpus)
    if run is None:
        return None
    plan = plan_start(run, world, device)

    folder = RunFolder(run.config.output)
    with files.writing(folder.logs):
        resources.enter_context(folder.lock.hold())
    if attempts.read(folder) != run.earlier_attempts:
        raise InputError(f"another job has run in {folder.root} meanwhile. Choose another output.")
    parent.keep(run.config)
    attempts.note_start(folder, world.size, len(set(gpus) - {None}), is_restart())
    files.remove(folder.failure)

    with files.writing(folder.log):
        resources.enter_context(_logging_to(folder.log))
    if folder.summary.exists():
        damage = folder.damage_to_model()
        if damage:
            log.warning(f"{damage} It is written again.")
    for line in plan.lines:
        log.info(line)
    warn_of_idle_steps(run.config)
    folder.write_manifest(_manifest(run, plan.start, world, device), run.config)
    write_code(folder.code, run.inputs.code)
    return plan.start


def _checked_run(
    config: Config, code: Code, world: World, gpus: list[str | None]
) -> CheckedRun | None:
    """Take the run that our own launcher has just checked, or else check it here."""
    check_ranks = partial(_check_ranks, world, gpus)
    handoff = Handoff.from_launcher()
    if handoff is None:
        return check_run(for_remaining_ranks(config), code, Purpose.RUN, check_ranks)
    run = handoff.read_run()
    check_ranks(run.config)
    return run


def _check_ranks(world: World, gpus: list[str | None], config: Config) -> None:
    """Refuse a config that does not suit the ranks which have been started."""
    if config.ranks.workers not in ("auto", world.size):
        raise InputError(
            f"ranks.workers is {config.ranks.workers}, and the launcher started {world.size} ranks."
        )
    config.check_split(world.size)
    check_places(world, config.rollout.tensor_parallel)
    node_gpus.check(config, [place.node for place in world.places], gpus)


def _manifest(run: CheckedRun, start: Start, world: World, device: Device) -> dict[str, Any]:
    offsets = run.origin.data_offsets
    return {
        "versions": libraries.versions(run.config, run.inputs.code, run.inputs.modules),
        "defaults": run.defaults,
        "hardware": _hardware(world, device),
        "threads": start.threads or world.cores_per_rank,
        "gpu_fraction": start.gpu_fraction,
        "shards": start.training.shards,
        "max_rank_tokens": start.training.max_rank_tokens,
        "most_split_ranks": start.training.most_split_ranks,
        "sha256": run.inputs.hashes,
        "image_tokens": run.inputs.image_tokens,
        "data_offset": offsets if run.config.data.sets else offsets.get("", 0),
        "has_new_data": run.origin.has_new_data,
    }


def _hardware(world: World, device: Device) -> dict[str, Any]:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    mpi = MPI.Get_library_version().splitlines()[0].strip("\0")
    return {
        "nodes": world.nodes,
        "workers": world.size,
        "device": device.name,
        "cpu": cpu[1] if cpu else platform.machine(),
        "mpi": " ".join(mpi.split()),
    }


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    with closing(logging.FileHandler(path)) as handler:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        # On a full disk the job's next write says so. Logging would add a traceback for each line.
        handler.handleError = lambda _: None  # type: ignore[method-assign, assignment]
        log.addHandler(handler)
        yield
        log.removeHandler(handler)
