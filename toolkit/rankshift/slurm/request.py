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
    """The job's ranks: `per_gpu` for each GPU. Without GPUs, `workers` ranks share the nodes."""
    slurm = config.slurm
    workers = config.ranks.workers
    gpus = slurm.nodes * slurm.gpus_per_node
    per_gpu = config.ranks.per_gpu
    engine = config.rollout.tensor_parallel
    on_a_node = slurm.gpus_per_node * per_gpu
    if on_a_node % engine:
        raise InputError(
            f"rollout.tensor_parallel is {engine}, which does not divide a node's {on_a_node} "
            "ranks."
        )
    if workers == "auto":
        return gpus * per_gpu if gpus else slurm.nodes * engine
    if gpus and workers != gpus * per_gpu:
        share = "a rank" if per_gpu == 1 else f"{per_gpu} ranks"
        raise InputError(
            f"ranks.workers is {workers}, and the job asks for {gpus} GPUs, each of which gets "
            f"{share}. Set ranks.workers=auto, or slurm.gpus_per_node=0 for CPU ranks."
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
    slurm = config.slurm
    gpus = slurm.gpus_per_node
    cpus = _cpus_per_task(config)
    extra = _sbatch_options(config)
    setup = [queued.version_line(), *setup_lines(slurm)]
    if not gpus:
        setup.append(f"export {node.FOR_THE_TASK}CUDA_VISIBLE_DEVICES=")
    parameters = {
        "nodes": slurm.nodes,
        # Binding a GPU to each task can break NCCL, so ranks choose by their number on the node.
        "gpus_per_node": gpus if gpus and slurm.gpu_request == "gpus-per-node" else None,
        "gres": f"gpu:{gpus}" if gpus and slurm.gpu_request == "gres" else None,
        "ntasks_per_node": gpus * config.ranks.per_gpu if gpus else None,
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
    given = {key: value for key, value in parameters.items() if value is not None}
    # submitit's default key is refused by sites that track such keys.
    return given | {"wckey": None}


def _cpus_per_task(config: Config) -> int:
    if config.slurm.cpus_per_task != "auto":
        return config.slurm.cpus_per_task
    if config.ranks.threads != "auto":
        return config.ranks.threads
    return _CPUS_PER_GPU if config.slurm.gpus_per_node else 1


def _sbatch_options(config: Config) -> dict[str, Any]:
    """The options that submitit passes on as they are, with the user's own."""
    slurm = config.slurm
    # submitit takes the time only in minutes, and counts tasks only by the node.
    options: dict[str, Any] = {"time": slurm.time, "chdir": os.getcwd(), "requeue": True}
    if not slurm.gpus_per_node:
        options["ntasks"] = slurm_workers(config)
    if slurm.min_nodes and slurm.min_nodes < slurm.nodes:
        options["no-kill"] = True
    for option in slurm.sbatch_options:
        name, _, value = option.removeprefix("--").partition("=")
        options[name] = value or True
    if "no-requeue" in options:
        del options["requeue"]
    return options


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
