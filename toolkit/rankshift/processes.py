"""What a process inherits from `srun` or `mpiexec`, and what it hands to its children."""

import ctypes
import os
import re
import signal

FULL_SIZE = "RANKSHIFT_FULL_SIZE"
"""Set for a restart inside an allocation, to the nodes and tasks that the allocation began with."""
BATCH_JOB = "RANKSHIFT_BATCH_JOB"
"""The batch job's id, for ranks that our own launcher starts without Slurm's variables."""

# A site's modules set variables of the same families to tune MPI or Slurm, and those must stay.
_FROM_A_LAUNCHER = re.compile(
    r"PMI2?_|PMIX_(?!MCA_)|HYDRA_|HYDI_|MPI_(LOCAL|APPNUM|UNIVERSE)"
    r"|OMPI_(?!MCA_|ALLOW_)|OMPI_MCA_(ess|orte|pmix|initial_wdir)"
    r"|SLURM_(?!CONF)|SLURMD_|SUBMITIT_"
    r"|RANKSHIFT_(FULL_SIZE|BATCH_JOB|QUEUED_BY|TASK_)"
    r"|(MASTER_ADDR|MASTER_PORT|RANK|WORLD_SIZE|LOCAL_RANK)$"
)
_PR_SET_PDEATHSIG = 1

libc = ctypes.CDLL(None)


def launched_tasks() -> int | None:
    """How many tasks a launcher started beside this one, or None when none did."""
    names = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
    counts = [int(os.environ[name]) for name in names if name in os.environ]
    for count in counts:
        if count > 1:
            return count
    # A Slurm step of one task is most often a shell, from which we start our own ranks.
    is_alone_under_mpiexec = counts and "SLURM_STEP_NUM_TASKS" not in os.environ
    return 1 if is_alone_under_mpiexec else None


def launched_rank() -> int:
    """This task's number according to its launcher. It is known before MPI starts."""
    for name in ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"):
        if name in os.environ:
            return int(os.environ[name])
    return 0


def own_job_id() -> str | None:
    # An array's last task has the whole array's number, and requeueing that would restart all.
    task = os.environ.get("SLURM_ARRAY_TASK_ID")
    if task:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
    return os.environ.get("SLURM_JOB_ID")


def batch_job_id() -> str | None:
    """The job's id if sbatch started it. An interactive allocation outlives what is run in it."""
    passed_on = os.environ.get(BATCH_JOB)
    if passed_on:
        return passed_on
    is_batch = os.environ.get("ENVIRONMENT") == "BATCH"
    return own_job_id() if is_batch else None


def requeue_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", "0"))


def is_restart() -> bool:
    """Whether this job has had ranks before in this allocation."""
    return FULL_SIZE in os.environ


def is_started_again() -> bool:
    """Whether this job has had ranks before, in this allocation or before a requeue."""
    return is_restart() or requeue_count() > 0


def clean_environment() -> dict[str, str]:
    """The environment without the variables that would make a child join this job."""
    return {name: value for name, value in os.environ.items() if not _FROM_A_LAUNCHER.match(name)}


def allowed_cores() -> frozenset[int]:
    """The cores that this process may use, which can be few of the machine's."""
    return frozenset(os.sched_getaffinity(0))


_FIRST_PARENT = os.getppid()


def die_if_orphaned() -> None:
    """Kill this rank if its launcher has died. Left running, it would hold a GPU and the folder."""
    if launched_tasks() and os.getppid() != _FIRST_PARENT:
        os.kill(os.getpid(), signal.SIGKILL)


def die_with_parent(by: signal.Signals = signal.SIGKILL) -> None:
    """Have the kernel end this process when the thread that started it ends."""
    libc.prctl(_PR_SET_PDEATHSIG, by.value)
