"""Slurm's environment variables: which are the user's settings, and which describe some job."""

import os
import re

from rankshift.processes import clean_environment

SHAPE = r"^(SLURM|SRUN)_.*(GPUS|GPU_BIND|PER_GPU|GRES|TRES|TASKS|PER_TASK|NPROCS|DISTRIBUTION)"
"""Matches, in Python and in bash, the variables that give a step its tasks and GPUs."""
_SIZE = r"SLURM_(NNODES|NODELIST|JOB_|MEM_PER_|CPUS_)"
_SIGNS_OF_A_JOB = ("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_ARRAY_JOB_ID")
# Inside a job nearly all are the job's own. These are still the user's, or the site's.
_SETTINGS = (
    "SLURM_CLUSTERS",
    "SLURM_DEBUG_FLAGS",
    "SLURM_HINT",
    "SLURM_JWT",
    "SLURM_MPI_TYPE",
    "SLURM_NETWORK",
    "SLURM_TIME_FORMAT",
)


def for_a_new_job() -> dict[str, str]:
    """This environment, without what describes an enclosing job or would reshape the new one."""
    settings = {name: value for name, value in os.environ.items() if _is_a_setting(name)}
    return clean_environment() | settings


def for_a_side_step() -> dict[str, str]:
    """The job's environment for a step of one task a node, which the job's shape would forbid."""
    return {name: value for name, value in os.environ.items() if not re.match(SHAPE, name)}


def _is_a_setting(name: str) -> bool:
    # srun sets this one to the plugin of its own step.
    if name == "SLURM_MPI_TYPE" and "SLURM_STEP_ID" in os.environ:
        return False
    if any(sign in os.environ for sign in _SIGNS_OF_A_JOB):
        return name in _SETTINGS
    return name.startswith("SLURM_") and not (re.match(SHAPE, name) or re.match(_SIZE, name))
