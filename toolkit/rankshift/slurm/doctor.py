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

from rankshift import sandbox
from rankshift.comm.network import Network
from rankshift.config import Config
from rankshift.config.job import SlurmConfig
from rankshift.config.private import keep_secrets
from rankshift.errors import InputError
from rankshift.host import gib
from rankshift.launch import mpi_library
from rankshift.launch.local import ONE_HOST
from rankshift.printing import fit_to_show
from rankshift.processes import clean_environment
from rankshift.slurm.probe import LINKS_MARK, MARK
from rankshift.slurm.request import mpi_plugin, setup_lines
from rankshift.storage.run_folder import RunFolder

_PATIENCE_S = 300
# Slurm numbers a batch script and salloc's shell from here on. Those hold no resources.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
Facts = list[dict[str, Any]]


class Finding(NamedTuple):
    subject: str
    text: str
    remedy: str | None = None
    """What to do about it, if the check has failed."""

    def __str__(self) -> str:
        verdict = "FAIL" if self.remedy else "ok"
        line = f"{verdict:6}{self.subject:15}{self.text}"
        return f"{line}\n{'':21}{self.remedy}" if self.remedy else line


def examine(config: Config) -> Iterator[Finding]:
    keep_secrets(config)
    slurm = config.slurm
    per_gpu = config.ranks.per_gpu
    yield _run_folder(Path(config.output))
    try:
        version_line = mpi_library.library_version().splitlines()[0]
        library = " ".join(version_line.strip("\0").split())
        in_allocation = "SLURM_JOB_ID" in os.environ
        tasks, command = _srun(slurm, per_gpu) if in_allocation else _mpiexec()
    except InputError as error:
        problem, _, remedy = str(error).rpartition(". ")
        yield Finding("MPI", problem, remedy)
        return
    yield Finding("MPI", library)
    yield _slurm(slurm)
    with sandbox.configured(config.sandbox):
        env = os.environ.copy() if in_allocation else clean_environment() | ONE_HOST
    if in_allocation:
        # With the job's modules and variables, on which NCCL's choice of a network depends. They
        # go in a private file, since anyone on the node can read a command line.
        with tempfile.NamedTemporaryFile("w", prefix="rankshift-") as script:
            script.write("\n".join([*setup_lines(slurm), 'exec "$@"']))
            script.flush()
            facts, links, output_tail = _probe(["bash", script.name, *command], per_gpu, env)
    else:
        facts, links, output_tail = _probe(command, per_gpu, env)
    yield _world(facts, tasks, command[0], output_tail, in_allocation)
    if not facts:
        return
    gpus = _gpus(facts, in_allocation, per_gpu)
    yield gpus
    yield _pinning(facts)
    yield _shared_memory(facts)
    yield _sandbox(facts, config.uses_sandbox)
    all_have_answered = len(facts) == facts[0]["size"]
    if all_have_answered and len(facts) > 1 and not gpus.remedy:
        yield from _links(links, len(facts), output_tail)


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
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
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
    offered = " ".join((listed.stdout + listed.stderr).split())
    wanted = mpi_plugin(slurm)
    if listed.returncode:
        return Finding(
            "Slurm", f"srun fails: {offered}", "Load Slurm's module, or check SLURM_CONF."
        )
    if wanted not in offered.replace(",", " ").split():
        remedy = "Set slurm.mpi to a plugin that your MPI library speaks, or load the site's MPI."
        return Finding("Slurm", f"srun has no --mpi={wanted}. It says: {offered}", remedy)
    return Finding("Slurm", f"srun offers --mpi={wanted}")


def _mpiexec() -> tuple[int, list[str]]:
    from rankshift.device import visible_gpus  # torch takes seconds to import

    tasks = max(1, visible_gpus())
    return tasks, [*mpi_library.local_launcher(), "-n", str(tasks)]


def _srun(slurm: SlurmConfig, per_gpu: int) -> tuple[int, list[str]]:
    """How many tasks to start in an allocation, and the command that starts them."""
    nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
    for_gpus = nodes * int(os.environ.get("SLURM_GPUS_ON_NODE", 1)) * per_gpu
    tasks = int(os.environ.get("SLURM_NTASKS", 0)) or for_gpus
    if "SLURM_GPUS_ON_NODE" not in os.environ:
        # A lone task cannot show that tasks are joined.
        tasks = max(2, tasks)
    options = [f"--mpi={mpi_plugin(slurm)}", f"--ntasks={tasks}", "--overcommit"]
    # Only a shell that is itself a step needs this, and on a shared node it can hide GPUs.
    if 0 <= int(os.environ.get("SLURM_STEP_ID", _FIRST_SPECIAL_STEP)) < _FIRST_SPECIAL_STEP:
        options.append("--overlap")
    return tasks, ["srun", *options, "--kill-on-bad-exit=1", *slurm.srun_options, *slurm.wrapper]


def _probe(launcher: list[str], per_gpu: int, env: dict[str, str]) -> tuple[Facts, Facts, str]:
    """Run probe.py. Returns each task's facts, each task's timings, and the end of their errors."""
    command = [*launcher, sys.executable, "-P", "-m", "rankshift.slurm.probe", str(per_gpu)]
    try:
        ran = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=env, timeout=_PATIENCE_S
        )
        printed = ran.stdout
        tail = fit_to_show(ran.stderr.decode(errors="replace")).strip()[-300:]
    except subprocess.TimeoutExpired as late:
        printed = late.stdout or b""
        tail = f"no answer in {_PATIENCE_S} s"
    lines = printed.decode(errors="replace").splitlines()
    return _marked(lines, MARK), _marked(lines, LINKS_MARK), tail


def _marked(lines: list[str], mark: str) -> Facts:
    return [json.loads(line.removeprefix(mark)) for line in lines if line.startswith(mark)]


def _world(facts: Facts, tasks: int, launcher: str, error: str, in_allocation: bool) -> Finding:
    remedy = "Set slurm.mpi: pmi2 for MPICH, pmix for Open MPI, cray_shasta for Cray MPICH."
    if len(facts) != tasks:
        text = f"{len(facts)} of {Path(launcher).name}'s {tasks} tasks answered: {error}"
        return Finding(
            "MPI world", text, f"Check that the nodes can read this environment. {remedy}"
        )
    size = min(each["size"] for each in facts)
    if size != tasks:
        return Finding("MPI world", f"srun started {tasks} tasks, and MPI sees {size}", remedy)
    if not all(each["threads"] for each in facts):
        return Finding("MPI world", "no MPI_THREAD_MULTIPLE", "Load an MPI module that has it.")
    if not in_allocation:
        started = "a rank starts" if tasks == 1 else f"{tasks} ranks start"
        return Finding("MPI world", f"{started} here. To check srun, run this under salloc")
    nodes = len({each["node"] for each in facts})
    noun = "nodes" if nodes > 1 else "node"
    return Finding("MPI world", f"srun joins {tasks} ranks on {nodes} {noun}")


def _gpus(facts: Facts, in_allocation: bool, per_gpu: int = 1) -> Finding:
    gpus = [each["gpu"] for each in facts if each["gpu"]]
    were_granted = in_allocation and "SLURM_GPUS_ON_NODE" in os.environ
    if len(gpus) < len(facts) and (gpus or were_granted):
        remedy = "Install a build of torch for these GPUs, and load the CUDA or ROCm module."
        return Finding(
            "GPUs",
            f"Slurm granted GPUs, and torch sees one on {len(gpus)} of {len(facts)} ranks",
            remedy,
        )
    shared = f"{len(gpus)} ranks share {len(set(gpus))} GPUs"
    if max(map(gpus.count, gpus), default=0) > per_gpu:
        remedy = "Start one task for each GPU: --ntasks-per-node must equal the GPUs of a node."
        return Finding("GPUs", shared, remedy)
    if len(set(gpus)) < len(gpus):
        return Finding("GPUs", f"{shared}, as ranks.per_gpu allows")
    if not gpus:
        return Finding("GPUs", "none here, so ranks run on the CPU")
    return Finding("GPUs", f"each rank has its own, of {facts[0]['visible_gpus']} that it sees")


def _links(links: Facts, tasks: int, error: str) -> Iterator[Finding]:
    """Report the slowest rank's rate, within its node and between nodes."""
    if len(links) < tasks:
        remedy = "Name the interface in slurm.env: NCCL_SOCKET_IFNAME, or GLOO_SOCKET_IFNAME."
        yield Finding("tensors", f"the ranks could not exchange any: {error}", remedy)
        return
    backend = links[0]["backend"]
    networks = [Network(*each["network"]) for each in links]
    names = sorted({network.name for network in networks} - {""})
    slow = [network for network in networks if network.is_sockets]
    for where in ("in a node", "between nodes"):
        rates = [each[where] for each in links if each[where]]
        if not rates:
            continue
        text = f"{backend} sums at {min(rates) / 1e9:.1f} GB/s a rank"
        if where == "in a node" or not names:
            yield Finding(where, text)
        elif slow:
            yield Finding(where, f"{text}, and has fallen back to sockets", slow[0].remedy)
        else:
            yield Finding(where, f"{text}, over {', '.join(names)}")


def _pinning(facts: Facts) -> Finding:
    lowest = min((each["memlock"] for each in facts if each["memlock"] >= 0), default=None)
    amount = "unlimited" if lowest is None else f"{lowest // 1024} KiB"
    limit = f"the memlock limit is {amount}"
    errors = [each["pin_error"] for each in facts if each["pin_error"]]
    if errors:
        remedy = "Add --propagate=NONE to slurm.srun_options, or ask the site to raise the limit."
        return Finding("pinned memory", f"{errors[0]}, and {limit}", remedy)
    works = "works" if any(each["gpu"] for each in facts) else "not needed without a GPU"
    return Finding("pinned memory", f"{works}, and {limit}")


def _shared_memory(facts: Facts) -> Finding:
    free = min(each["shared_bytes"] for each in facts)
    text = f"/dev/shm has {gib(free)} free"
    remedy = "It holds lag + 1 copies of the weights. Enlarge it; in Docker, with --shm-size."
    return Finding("shared memory", text, remedy if free < 2**30 else None)


def _sandbox(facts: Facts, is_needed: bool) -> Finding:
    errors = [each["sandbox_error"] for each in facts if each["sandbox_error"]]
    if not errors:
        runtimes = " and ".join(sorted({each["sandbox"] for each in facts}))
        return Finding("sandbox", f"a model's code runs under the runtime {runtimes}")
    problem, _, remedy = errors[0].rpartition(". ")
    if is_needed:
        return Finding("sandbox", problem, remedy)
    return Finding("sandbox", f"not needed by this config. {problem}")
