"""The nodes of a running job: which of them answer, and how srun starts on some of them."""

import os
import re
import shlex
import subprocess
from typing import NamedTuple

from rankshift.processes import FULL_SIZE
from rankshift.slurm import queue, variables

# Long enough for srun to give up on a dead node, or to wait out the controller's rate limit.
_PATIENCE_S = 60
# Before this version, the cores of a step that has lost a node stay marked as used.
_FREES_CORES_SINCE = (23, 2, 3)


class Nodes(NamedTuple):
    held: list[str]
    """The nodes that Slurm still counts as the job's."""
    answering: list[str]


class Step(NamedTuple):
    nodes: list[str]
    overlaps: bool

    def as_shell(self) -> str:
        """The commands after which restart.sh starts this step."""
        all_nodes, all_tasks = full_size()
        count = len(self.nodes)
        names = ",".join(self.nodes)
        tasks = all_tasks if count == all_nodes else max(1, all_tasks // all_nodes) * count
        values = {FULL_SIZE: f"{all_nodes} {all_tasks}"}
        values |= dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), names)
        values |= dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), str(count))
        values |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), str(tasks))
        if "SLURM_GPUS" in os.environ:
            values["SLURM_GPUS"] = _gpus_on(count)
        options = [f"--nodelist={names}", f"--nodes={count}", f"--ntasks={tasks}"]
        if self.overlaps:
            options.append("--overlap")
        assignments = [f"{name}={value}" for name, value in values.items()]
        return (
            f"export {shlex.join(assignments)}\n"
            "unset SLURM_TASKS_PER_NODE SLURM_JOB_CPUS_PER_NODE\n"
            f"again=({shlex.join(options)})"
        )


def full_size() -> tuple[int, int]:
    """The nodes and tasks that the allocation began with."""
    if FULL_SIZE in os.environ:
        nodes, tasks = map(int, os.environ[FULL_SIZE].split())
        return nodes, tasks
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    by_the_node = nodes * int(os.environ.get("SLURM_NTASKS_PER_NODE", "1"))
    return nodes, int(os.environ.get("SLURM_NTASKS", by_the_node))


def in_the_last_step() -> list[str]:
    return _expand(os.environ["SLURM_JOB_NODELIST"])


def probe(job: queue.Job) -> Nodes:
    """Find the job's nodes that answer.

    All are asked in one step, since sites limit how often a user may call the controller.
    """
    held = _expand(job.nodes) or in_the_last_step()
    answers = _answers_of(held)
    if set(held) - answers:
        # One dead node ends the step, and Slurm refuses a step that names a node which it has
        # dropped meanwhile. So the silent ones are asked once more.
        job_now = queue.ask([job.id])[job.id]
        held = _expand(job_now.nodes) or held
        answers |= _answers_of([node for node in held if node not in answers])
    return Nodes(held, [node for node in held if node in answers])


def needs_overlap(nodes: Nodes) -> bool:
    """Whether the dead step still counts as using the nodes.

    Only then is --overlap worth its risk: before Slurm 26.05.3, such a step on a shared node may
    get fewer GPUs than its job (ticket 24862).
    """
    if nodes.answering != nodes.held:
        return True
    all_nodes, _ = full_size()
    return len(nodes.held) < all_nodes and _slurm_version() < _FREES_CORES_SINCE


def _gpus_on(nodes: int) -> str:
    """The job's --gpus, such as `8` or `a100:8`, for that many nodes."""
    nodes_before = int(os.environ["SLURM_JOB_NUM_NODES"])

    def scaled(count: re.Match[str]) -> str:
        return str(int(count[0]) * nodes // nodes_before)

    return re.sub(r"\d+(?=,|$)", scaled, os.environ["SLURM_GPUS"])


def _slurm_version() -> tuple[int, ...]:
    numbers = re.findall(r"\d+", _output_of("srun", "--version"))
    return tuple(map(int, numbers[:3]))


def _expand(nodes: str) -> list[str]:
    """The names in one of Slurm's lists of nodes, such as `gpu[1-3]`."""
    return _output_of("scontrol", "show", "hostnames", nodes).split() if nodes else []


def _answers_of(nodes: list[str]) -> set[str]:
    if not nodes:
        return set()
    where = [f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}"]
    how = ["--ntasks-per-node=1", "--overlap", "--gres=none", "--mpi=none", "--kill-on-bad-exit=0"]
    return set(_output_of("srun", *where, *how, "printenv", "SLURMD_NODENAME").split())


def _output_of(*command: str) -> str:
    """What the command has printed when it ends, or when its time is up."""
    try:
        printed = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=variables.for_a_side_step(),
            timeout=_PATIENCE_S,
        ).stdout
    except subprocess.TimeoutExpired as late:
        printed = late.stdout or b""
    except OSError:
        printed = b""
    return printed.decode(errors="replace")
