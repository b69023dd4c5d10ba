"""Fits a checked run to the machine that its ranks have started on."""

from dataclasses import dataclass
from typing import Literal

from rankshift import host
from rankshift.comm.world import World
from rankshift.device import Device
from rankshift.hub.start import Start
from rankshift.models.shape import Shape
from rankshift.preflight import live_processes
from rankshift.preflight.check import CheckedRun
from rankshift.preflight.disk_plan import DiskPlan
from rankshift.preflight.memory_parts import Machine
from rankshift.preflight.memory_plan import MemoryPlan
from rankshift.preflight.supervised import as_job


@dataclass(frozen=True)
class StartPlan:
    start: Start
    lines: list[str]
    """The memory plan and the disk plan, for the log."""


def plan_start(run: CheckedRun, world: World, device: Device) -> StartPlan:
    """Refuse a job for which the machine has too little memory, disk or processes, or plan it."""
    config = as_job(run.config, run.inputs)
    machine = Machine(
        workers=world.size,
        nodes=world.nodes,
        has_gpus=device.is_gpu,
        gpu_bytes=device.memory_bytes,
        host_bytes=host.total_bytes(),
        shared_bytes=host.shared_memory_bytes(),
        unified_bytes=device.unified_bytes,
    )
    shape = Shape.of(run.inputs.model.folder, config, run.inputs.frozen, run.inputs.image_tokens)
    environments = live_processes.count(config, run.inputs.eval_data)
    memory = MemoryPlan(config, shape, machine, environments, run.kept_split)
    memory.check()
    live_processes.check(environments, world.size, world.nodes)
    disk = DiskPlan(config, shape, device.is_gpu)
    disk.check()

    start = Start(
        config=config,
        inputs=run.inputs,
        origin=run.origin,
        threads=_threads(run, device),
        gpu_fraction=_gpu_fraction(run, device),
        training=memory.setup,
        gpu_share=memory.gpu_share,
        resident_bytes=memory.resident_bytes,
    )
    return StartPlan(start, [*memory.lines(), disk.line()])


def _threads(run: CheckedRun, device: Device) -> int | None:
    """Choose each rank's threads. A reproducible run's must not follow from the free cores."""
    if run.earlier_threads is not None:
        return run.earlier_threads
    if run.config.ranks.threads != "auto":
        return run.config.ranks.threads
    return device.reproducible_threads if run.config.reproducible else None


def _gpu_fraction(run: CheckedRun, device: Device) -> float | Literal["auto"]:
    """Choose the GPU's share of the update. A reproducible run's must not follow from a timing."""
    if run.earlier_gpu_fraction is not None:
        return run.earlier_gpu_fraction
    fraction = run.config.offload.gpu_fraction
    if fraction == "auto" and run.config.reproducible:
        return device.reproducible_gpu_fraction
    return fraction
