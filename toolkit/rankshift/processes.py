"""What a process inherits from `srun` or `mpiexec`, and what it hands to its children."""

import ctypes
import os
import re
import signal

# A site's modules set variables of the same families to tune MPI or Slurm, and those must stay.
_FROM_A_LAUNCHER = re.compile(
    r"PMI2?_|PMIX_(?!MCA_)|HYDRA_|HYDI_|MPI_(LOCAL|APPNUM|UNIVERSE)"
    r"|OMPI_(?!MCA_|ALLOW_)|OMPI_MCA_(ess|orte|pmix|initial_wdir)"
    r"|SLURM_(?!CONF)|SLURMD_|SUBMITIT_"
    r"|(MASTER_ADDR|MASTER_PORT|RANK|WORLD_SIZE|LOCAL_RANK)$"
)
_PR_SET_PDEATHSIG = 1

libc = ctypes.CDLL(None)


def launched_tasks() -> int | None:
    """How many tasks a launcher started beside this one, or None when none did."""
    names = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
    counts = [int(os.environ[name]) for name in names if name in os.environ]
    # A Slurm step of one task is most often a shell, from which we start our own ranks.
    is_alone_under_mpiexec = counts and "SLURM_STEP_NUM_TASKS" not in os.environ
    return next((count for count in counts if count > 1), 1 if is_alone_under_mpiexec else None)


def launched_rank() -> int:
    """This task's number according to its launcher. It is known before MPI starts."""
    names = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


def clean_environment() -> dict[str, str]:
    """The environment without the variables that would make a child join this job."""
    return {name: value for name, value in os.environ.items() if not _FROM_A_LAUNCHER.match(name)}


def allowed_cores() -> frozenset[int]:
    """The cores that this process may use, which can be few of the machine's."""
    return frozenset(os.sched_getaffinity(0))


_FIRST_PARENT = os.getppid()


def die_if_orphaned() -> None:
    """A launcher that is killed may leave its ranks running, holding the GPUs and the folder."""
    if launched_tasks() and os.getppid() != _FIRST_PARENT:
        os.kill(os.getpid(), signal.SIGKILL)


def die_with_parent(by: signal.Signals = signal.SIGKILL) -> None:
    """Have the kernel end this process when the thread that started it ends."""
    libc.prctl(_PR_SET_PDEATHSIG, by.value)
