"""Rank 0's work before any rank begins: check everything, and only then take the run folder."""

import logging
import platform
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpi4py import MPI

from rankshift import host
from rankshift.config import Config
from rankshift.config_file import dump_config
from rankshift.device import Device
from rankshift.errors import InputError
from rankshift.models.shape import Shape
from rankshift.offload.updater import Fraction
from rankshift.runtime import preflight
from rankshift.runtime.memory_plan import Machine, MemoryPlan
from rankshift.runtime.world import World
from rankshift.storage import attempts, code, files
from rankshift.storage.run_folder import RunFolder

log = logging.getLogger("rankshift")


@dataclass(frozen=True)
class Start:
    """What rank 0 settles for everyone before the work begins."""

    inputs: preflight.Inputs
    threads: int | None
    """None lets each rank use its share of the cores."""
    gpu_fraction: Fraction
    smallest_team: int | None
    gpu_share: float


def claim(
    config: Config,
    check_inputs: Callable[[], preflight.Inputs],
    world: World,
    device: Device,
    gpus: list[str],
    resources: ExitStack,
) -> Start | None:
    """None when the run is finished. `gpus` names the GPU of each rank that has one."""
    if preflight.is_finished(config):
        return None
    if config.ranks.workers not in ("auto", world.size):
        raise InputError(
            f"ranks.workers is {config.ranks.workers}, and the launcher started {world.size} ranks."
        )
    config.ranks.check_split(world.size)
    if gpus and (len(gpus) < world.size or max(Counter(gpus).values()) > config.ranks.per_gpu):
        raise InputError(
            f"the launcher started {world.size} ranks, and they see {len(set(gpus))} GPUs. "
            "Start one task for each GPU, or let them share with ranks.per_gpu."
        )
    inputs = check_inputs()
    sizes = device.memory_bytes, host.total_bytes(), host.shared_memory_bytes()
    machine = Machine(world.size, world.nodes, device.is_gpu, *sizes)
    memory = MemoryPlan(config, Shape.of(inputs.model, config), machine)
    memory.check()
    threads = None if config.ranks.threads == "auto" else config.ranks.threads
    fraction = config.offload.gpu_fraction
    if config.reproducible:
        frozen = preflight.frozen(config)
        threads = frozen.get("threads", threads or device.reproducible_threads)
        fraction = device.reproducible_gpu_fraction if fraction == "auto" else fraction
        fraction = frozen.get("gpu_fraction", fraction)
    folder = RunFolder(config.output)
    resources.enter_context(folder.lock())
    attempts.note_start(folder, world.size, len(set(gpus)))
    files.remove(folder.failure)
    resources.enter_context(_logging_to(folder.log))
    for line in memory.lines():
        log.info(line)
    hardware = _hardware(world, device)
    settled = {"threads": threads or world.cores_per_rank, "gpu_fraction": fraction}
    manifest = preflight.make_manifest(config, inputs, settled, hardware)
    files.write_json(folder.manifest, manifest)
    code.write(folder.code, inputs.code)
    files.write_bytes(folder.config, dump_config(config).encode())
    team = memory.team if config.train.backend == "deepspeed" else None
    return Start(inputs, threads, fraction, team, memory.gpu_share)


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
        log.addHandler(handler)
        yield
        log.removeHandler(handler)
