"""Ranks join, and rank 0 checks everything before it takes the run folder. Importing starts MPI."""

import logging
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import transformers
from mpi4py import MPI

from rankshift import host, signals
from rankshift.comm.cell import check_places
from rankshift.comm.failure import Failures
from rankshift.comm.world import World
from rankshift.config import Config
from rankshift.config.private import with_variables
from rankshift.device import Device
from rankshift.errors import InputError, JobError, StoppedError
from rankshift.hub.start import Inputs, Start
from rankshift.launch import gpus as node_gpus
from rankshift.models.shape import Shape
from rankshift.preflight import libraries, live_processes
from rankshift.preflight.disk_plan import DiskPlan
from rankshift.preflight.memory_plan import Machine, MemoryPlan
from rankshift.preflight.resume import Resume
from rankshift.preflight.settings import as_it_runs
from rankshift.preflight.settle import settle, warn_of_idle_steps
from rankshift.printing import log
from rankshift.storage import attempts, code, files, parent
from rankshift.storage.run_folder import RunFolder
from rankshift.worker.job import Job


def join(
    config: Config,
    check_inputs: Callable[[Config], Inputs],
    after_stop: Callable[[StoppedError], None],
    is_restart: bool,
) -> dict[str, Any]:
    """Run the job as one of a launcher's ranks. All return its summary, or raise the same error.

    Rank 0 alone makes the two calls.
    """
    transformers.logging.disable_progress_bar()
    with closing(World()) as world, ExitStack() as resources:
        device = Device(world.node.rank, config.ranks.per_gpu)
        folder = RunFolder(config.output)
        # The folder is not ours yet, so a failure here leaves no record in it.
        with Failures(None, world).end_the_job():
            gpus = world.gather(node_gpus.identify(device))
            verdict: Start | InputError | JobError | None = None
            try:
                if world.rank == 0:
                    verdict = claim(
                        config, check_inputs, world, device, gpus, resources, is_restart
                    )
            except (InputError, JobError) as error:
                verdict = error
            # Rank 0 keeps its own, which holds the file of rows open.
            copy = world.broadcast(verdict)
            verdict = copy if world.rank else verdict
        if isinstance(verdict, InputError | JobError):
            raise verdict
        stop = None
        if verdict:
            # Only rank 0 knows the new folder of an evaluation or of a reproduction.
            folder = RunFolder(verdict.config.output)
            with (failures := Failures(folder.failure, world)).end_the_job():
                job = Job(
                    with_variables(verdict.config), world, device, failures, verdict, resources
                )
                stop = job.run(signals.received)
                if stop and world.rank == 0:
                    attempts.note(folder, "stopped", signal=stop.by.name, steps=stop.steps)
                    after_stop(stop)
        summary = world.broadcast(None if world.rank else folder.read_summary())
    signals.received.clear()
    if stop:
        raise stop
    return summary


def claim(
    config: Config,
    check_inputs: Callable[[Config], Inputs],
    world: World,
    device: Device,
    gpus: list[str | None],
    resources: ExitStack,
    is_restart: bool,
) -> Start | None:
    """None when the run is finished. `gpus` names each rank's GPU, if it has one."""
    resume = Resume(config)
    if resume.is_finished():
        return None
    config = as_it_runs(resume.config)
    earlier_attempts = attempts.read(RunFolder(config.output))
    if config.ranks.workers not in ("auto", world.size):
        raise InputError(
            f"ranks.workers is {config.ranks.workers}, and the launcher started {world.size} ranks."
        )
    config.check_split(world.size)
    check_places(world, config.rollout.tensor_parallel)
    node_gpus.check(config, [place.node for place in world.places], gpus)
    inputs = check_inputs(config)
    config, origin = settle(config, inputs)
    memory, disk = _plan(config, inputs, world, device)
    threads = None if config.ranks.threads == "auto" else config.ranks.threads
    fraction = config.offload.gpu_fraction
    if config.reproducible:
        threads = resume.frozen.get("threads", threads or device.reproducible_threads)
        fraction = device.reproducible_gpu_fraction if fraction == "auto" else fraction
        fraction = resume.frozen.get("fraction", fraction)
    folder = RunFolder(config.output)
    with files.writing(folder.logs):
        resources.enter_context(folder.lock.hold())
    if attempts.read(folder) != earlier_attempts:
        raise InputError(f"another job has run in {folder.root} meanwhile. Choose another output.")
    parent.keep(config)
    attempts.note_start(folder, world.size, len(set(gpus) - {None}), is_restart)
    files.remove(folder.failure)
    with files.writing(folder.log):
        resources.enter_context(_logging_to(folder.log))
    if folder.summary.exists() and (damage := folder.damage_to_model()):
        log.warning(f"{damage} It is written again.")
    for line in (*memory.lines(), disk.line()):
        log.info(line)
    warn_of_idle_steps(config)
    manifest = {
        "versions": libraries.versions(config, inputs.code, inputs.modules),
        "defaults": resume.defaults,
        "hardware": _hardware(world, device),
        "threads": threads or world.cores_per_rank,
        "gpu_fraction": fraction,
        "sha256": inputs.hashes,
        "data_offset": origin.data_offset,
        "has_new_data": origin.has_new_data,
    }
    folder.write_manifest(manifest, config)
    code.write(folder.code, inputs.code)
    team = memory.team if config.train.traits.is_sharded else None
    offload = config.offload.model_copy(update={"host_sum_fraction": memory.host_sum_fraction})
    config = config.model_copy(update={"offload": offload})
    return Start(
        config, inputs, origin, threads, fraction, team, memory.gpu_share, memory.resident_bytes
    )


def _plan(
    config: Config, inputs: Inputs, world: World, device: Device
) -> tuple[MemoryPlan, DiskPlan]:
    """Refuses a job for which this machine has too little memory, disk or processes."""
    sizes = device.memory_bytes, host.total_bytes(), host.shared_memory_bytes()
    machine = Machine(world.size, world.nodes, device.is_gpu, *sizes, device.unified_bytes)
    shape = Shape.of(inputs.model.folder, config, inputs.frozen)
    environments = live_processes.count(config, inputs.eval_data)
    memory = MemoryPlan(config, shape, machine, environments)
    memory.check()
    live_processes.check(environments, world.size, world.nodes)
    disk = DiskPlan(config, shape, device.is_gpu)
    disk.check()
    return memory, disk


def _hardware(world: World, device: Device) -> dict[str, Any]:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "nodes": world.nodes,
        "workers": world.size,
        "device": device.name,
        "cpu": cpu[1] if cpu else platform.machine(),
        "mpi": " ".join(MPI.Get_library_version().splitlines()[0].strip("\0").split()),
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
