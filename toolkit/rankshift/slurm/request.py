"""What a config asks of Slurm, as submitit's parameters. Every value in the script stays text."""

import os
import shlex
import sys
from typing import Any

from rankshift.config import Config
from rankshift.config.job import SlurmConfig
from rankshift.errors import InputError
from rankshift.launch import mpi_library, node
from rankshift.slurm import queued, variables

# Enough for the worker, the CPU's part of the update, and reward helpers.
_CPUS_PER_GPU = 4


def slurm_workers(config: Config) -> int:
    """`per_gpu` ranks for each GPU. Without GPUs, `workers` ranks share the nodes."""
    slurm, workers = config.slurm, config.ranks.workers
    gpus = slurm.nodes * slurm.gpus_per_node
    per_gpu = config.ranks.per_gpu
    cell, on_a_node = config.rollout.tensor_parallel, slurm.gpus_per_node * per_gpu
    if on_a_node % cell:
        raise InputError(
            f"rollout.tensor_parallel is {cell}, which does not divide a node's {on_a_node} ranks."
        )
    if workers == "auto":
        return gpus * per_gpu or slurm.nodes * cell
    if gpus and workers != gpus * per_gpu:
        raise InputError(
            f"ranks.workers is {workers}, and the job asks for {gpus} GPUs, each of which gets "
            f"{'a rank' if per_gpu == 1 else f'{per_gpu} ranks'}. Set ranks.workers=auto, or "
            "slurm.gpus_per_node=0 for CPU ranks."
        )
    if workers < slurm.nodes:
        raise InputError(f"ranks.workers is {workers}, too few for slurm.nodes={slurm.nodes}.")
    return workers


def mpi_plugin(slurm: SlurmConfig) -> str:
    if slurm.mpi != "auto":
        return slurm.mpi
    chosen = variables.for_a_new_job().get("SLURM_MPI_TYPE")
    return chosen or mpi_library.srun_plugin(mpi_library.library_version())


def task_python(slurm: SlurmConfig) -> str:
    """The command that starts Python in each task."""
    return shlex.join([*slurm.wrapper, slurm.python or sys.executable, "-P"])


def request(config: Config) -> dict[str, Any]:
    slurm, threads = config.slurm, config.ranks.threads
    cpus, gpus = slurm.cpus_per_task, slurm.gpus_per_node
    if cpus == "auto":
        cpus = threads if threads != "auto" else _CPUS_PER_GPU if gpus else 1
    # submitit takes the time only in minutes, and counts tasks only by the node.
    extra: dict[str, Any] = {"time": slurm.time, "chdir": os.getcwd(), "requeue": True}
    if not gpus:
        extra["ntasks"] = slurm_workers(config)
    if (slurm.min_nodes or slurm.nodes) < slurm.nodes:
        extra["no-kill"] = True
    for option in slurm.sbatch_options:
        name, _, value = option.removeprefix("--").partition("=")
        extra[name] = value or True
    if "no-requeue" in extra:
        del extra["requeue"]
    setup = [queued.version_line(), *setup_lines(slurm)]
    if not gpus:
        setup.append(f"export {node.FOR_THE_TASK}CUDA_VISIBLE_DEVICES=")
    parameters = {
        "nodes": slurm.nodes,
        # Binding a GPU to each task can break NCCL, so ranks choose by their number on the node.
        "gpus_per_node": gpus if gpus and slurm.gpu_request == "gpus-per-node" else None,
        "gres": f"gpu:{gpus}" if gpus and slurm.gpu_request == "gres" else None,
        "ntasks_per_node": gpus * config.ranks.per_gpu or None,
        "cpus_per_task": cpus,
        **slurm.model_dump(include={"partition", "account", "qos", "constraint", "mem"}),
        "signal_delay_s": slurm.warning_delay,
        "stderr_to_stdout": True,
        "additional_parameters": extra,
        "setup": setup,
        # Slurm 22.05's srun does not inherit the CPU count, and outlives a killed rank unasked.
        "srun_args": [
            f"--mpi={mpi_plugin(slurm)}",
            f"--cpus-per-task={cpus}",
            "--kill-on-bad-exit=1",
            *slurm.srun_options,
        ],
    }
    # submitit's default key is refused by sites that track such keys.
    return {key: value for key, value in parameters.items() if value is not None} | {"wckey": None}


def setup_lines(slurm: SlurmConfig) -> list[str]:
    """What the shell does before `srun`. The lines may hold secrets."""
    lines = [f"module load {shlex.quote(name)} || exit" for name in slurm.modules]
    for name, value in slurm.model_dump()["env"].items():
        # srun overwrites the lists of GPUs, so each task sets those itself.
        exported = node.FOR_THE_TASK + name if name in node.GPU_LISTS else name
        if isinstance(value, str):
            lines.append(f"export {exported}={shlex.quote(value)}")
        else:
            lines += _copy_lines(value["from_env"], exported)
    return lines


def _copy_lines(source: str, target: str) -> list[str]:
    """Shell lines that give a variable the value which another has in the job."""
    message = shlex.quote(f"error: slurm.env: the job's environment has no {source}.")
    stop = f"{{ echo {message} >&2; exit {InputError.exit_status}; }}"
    return [f"{target}=$(printenv {shlex.quote(source)}) || {stop}", f"export {target}"]
