"""Checks what a job needs, on a login node or inside an allocation. A failure names its remedy."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rankshift.config.job import SlurmConfig
from rankshift.errors import InputError
from rankshift.host import gib
from rankshift.processes import clean_environment
from rankshift.runtime import mpi_library
from rankshift.runtime.launch import ONE_HOST
from rankshift.slurm.probe import MARK
from rankshift.slurm.request import mpi_plugin
from rankshift.storage.run_folder import RunFolder

_PATIENCE_S = 300
Facts = list[dict[str, Any]]


class Finding(NamedTuple):
    subject: str
    text: str
    remedy: str | None = None
    """Set when the check has failed."""

    def __str__(self) -> str:
        line = f"{'FAIL' if self.remedy else 'ok':6}{self.subject:15}{self.text}"
        return f"{line}\n{'':21}{self.remedy}" if self.remedy else line


def examine(slurm: SlurmConfig, output: Path) -> Iterator[Finding]:
    yield _run_folder(output)
    try:
        library = " ".join(mpi_library.library_version().splitlines()[0].strip("\0").split())
        in_allocation = "SLURM_JOB_ID" in os.environ
        tasks, command = (
            _srun(slurm) if in_allocation else (1, [*mpi_library.local_launcher(), "-n", "1"])
        )
    except InputError as error:
        problem, _, remedy = str(error).rpartition(". ")
        yield Finding("MPI", problem, remedy)
        return
    yield Finding("MPI", library)
    yield _slurm(slurm)
    facts, output_tail = _probe(
        command, os.environ.copy() if in_allocation else clean_environment() | ONE_HOST
    )
    yield _world(facts, tasks, command[0], output_tail, in_allocation)
    if facts:
        yield from (_gpus(facts, in_allocation), _pinning(facts), _shared_memory(facts))


def _run_folder(output: Path) -> Finding:
    try:
        RunFolder(output).check_writable()
    except InputError as error:
        return Finding(
            "run folder", str(error), "Set output to a folder that all nodes can write in."
        )
    nearest = next(path for path in [output, *output.parents] if path.exists())
    text = f"{output}, {gib(shutil.disk_usage(nearest).free)} free"
    try:
        with tempfile.TemporaryFile(dir=nearest) as file:
            os.write(file.fileno(), b"0")
            os.fsync(file.fileno())
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                text += ". It has no locks, so a second job in a folder goes unnoticed"
    except OSError as error:
        return Finding(
            "run folder", f"{nearest}: {error.strerror}", "Free space, or check your quota."
        )
    return Finding("run folder", text)


def _slurm(slurm: SlurmConfig) -> Finding:
    if not shutil.which("srun"):
        return Finding(
            "Slurm", "not on PATH. `rankshift run` works without it, and `submit` does not"
        )
    listed = subprocess.run(["srun", "--mpi=list"], capture_output=True, text=True)
    offered, wanted = " ".join((listed.stdout + listed.stderr).split()), mpi_plugin(slurm)
    if listed.returncode:
        return Finding(
            "Slurm", f"srun fails: {offered}", "Load Slurm's module, or check SLURM_CONF."
        )
    if wanted not in offered.replace(",", " ").split():
        remedy = "Set slurm.mpi to a plugin that your MPI library speaks, or load the site's MPI."
        return Finding("Slurm", f"srun has no --mpi={wanted}. It says: {offered}", remedy)
    return Finding("Slurm", f"srun offers --mpi={wanted}")


def _srun(slurm: SlurmConfig) -> tuple[int, list[str]]:
    """A task for each GPU, and at least two, since a lone one cannot show that they are joined."""
    nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
    for_gpus = nodes * int(os.environ.get("SLURM_GPUS_ON_NODE", 1))
    tasks = int(os.environ.get("SLURM_NTASKS", 0)) or for_gpus
    tasks = tasks if "SLURM_GPUS_ON_NODE" in os.environ else max(2, tasks)
    options = [f"--mpi={mpi_plugin(slurm)}", f"--ntasks={tasks}", "--overcommit", "--overlap"]
    return tasks, ["srun", *options, "--kill-on-bad-exit=1", *slurm.srun_options, *slurm.wrapper]


def _probe(launcher: list[str], env: dict[str, str]) -> tuple[Facts, str]:
    command = [*launcher, sys.executable, "-P", "-m", "rankshift.slurm.probe"]
    try:
        ran = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=env,
            timeout=_PATIENCE_S,
        )
    except subprocess.TimeoutExpired:
        return [], f"no answer in {_PATIENCE_S} s"
    lines = [line for line in ran.stdout.splitlines() if line.startswith(MARK)]
    return [json.loads(line.removeprefix(MARK)) for line in lines], ran.stderr.strip()[-300:]


def _world(facts: Facts, tasks: int, launcher: str, error: str, in_allocation: bool) -> Finding:
    remedy = "Set slurm.mpi: pmi2 for MPICH, pmix for Open MPI, cray_shasta for Cray MPICH."
    if len(facts) != tasks:
        text = f"{len(facts)} of {Path(launcher).name}'s {tasks} tasks answered: {error}"
        return Finding(
            "MPI world", text, f"Check that the nodes can read this environment. {remedy}"
        )
    if (size := min(each["size"] for each in facts)) != tasks:
        return Finding("MPI world", f"srun started {tasks} tasks, and MPI sees {size}", remedy)
    if not all(each["threads"] for each in facts):
        return Finding("MPI world", "no MPI_THREAD_MULTIPLE", "Load an MPI module that has it.")
    if not in_allocation:
        return Finding("MPI world", "a rank starts here. To check srun, run this under salloc")
    nodes = len({each["node"] for each in facts})
    return Finding("MPI world", f"srun joins {tasks} ranks on {nodes} node{'s' * (nodes > 1)}")


def _gpus(facts: Facts, in_allocation: bool) -> Finding:
    gpus = [each["gpu"] for each in facts if each["gpu"]]
    if len(gpus) < len(facts) and (gpus or (in_allocation and "SLURM_GPUS_ON_NODE" in os.environ)):
        remedy = "Install a build of torch for these GPUs, and load the CUDA or ROCm module."
        return Finding(
            "GPUs",
            f"Slurm granted GPUs, and torch sees one on {len(gpus)} of {len(facts)} ranks",
            remedy,
        )
    if len(set(gpus)) < len(gpus):
        remedy = "Start one task for each GPU: --ntasks-per-node must equal the GPUs of a node."
        return Finding("GPUs", f"{len(gpus)} ranks share {len(set(gpus))} GPUs", remedy)
    if not gpus:
        return Finding("GPUs", "none here, so ranks run on the CPU")
    return Finding("GPUs", f"each rank has its own, of {facts[0]['visible_gpus']} that it sees")


def _pinning(facts: Facts) -> Finding:
    lowest = min((each["memlock"] for each in facts if each["memlock"] >= 0), default=None)
    limit = f"the memlock limit is {'unlimited' if lowest is None else f'{lowest // 1024} KiB'}"
    if error := next((each["pin_error"] for each in facts if each["pin_error"]), None):
        remedy = "Add --propagate=NONE to slurm.srun_options, or ask the site to raise the limit."
        return Finding("pinned memory", f"{error}, and {limit}", remedy)
    works = "works" if any(each["gpu"] for each in facts) else "not needed without a GPU"
    return Finding("pinned memory", f"{works}, and {limit}")


def _shared_memory(facts: Facts) -> Finding:
    text = f"/dev/shm has {gib(free := min(each['shared_bytes'] for each in facts))} free"
    remedy = "It holds lag + 1 copies of the weights. Enlarge it; in Docker, with --shm-size."
    return Finding("shared memory", text, remedy if free < 2**30 else None)
