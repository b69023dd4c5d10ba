"""Makes a compute node's process fit to work in, before torch is imported."""

import importlib.metadata
import os
import resource
import tempfile
from pathlib import Path

from rankshift.errors import InputError
from rankshift.launch import libfabric

GPU_LISTS = (
    "CUDA_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
)
"""The variables in which Slurm names a task's GPUs, whatever the batch script has set them to."""
FOR_THE_TASK = "RANKSHIFT_TASK_"
"""The prefix under which the script's value for one of `GPU_LISTS` reaches the task."""

# Their defaults lie in the home folder, which all nodes share and some cannot write to.
_CACHES = (
    "CUDA_CACHE_PATH",
    "FLASHINFER_WORKSPACE_BASE",
    "MIOPEN_CUSTOM_CACHE_DIR",
    "MIOPEN_USER_DB_PATH",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "VLLM_CACHE_ROOT",
    "VLLM_CONFIG_ROOT",
)
_ALLOCATOR_SETTINGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_AMD_DRIVER = Path("/dev/kfd")


def prepare() -> None:
    """Set the variables and limits that torch, MPI and the GPU libraries read as they load."""
    # Huge pages for large tensors. torch reads this once, at its first allocation.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    root = _private_folder()
    for name in _CACHES:
        os.environ.setdefault(name, str(root / name.lower()))
    # srun passes on the login node's limit, which is often 64 KiB.
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
    # UCX's addresses overflow the 1,024 bytes that Slurm's pmi2 plugin reads, now and then even
    # with one interface (MPICH 5.0, Slurm 22.05). PyPI's build also has libfabric, whose are short.
    if "PMI_JOBID" in os.environ and list(importlib.metadata.distributions(name="mpich")):
        os.environ.setdefault("MPIR_CVAR_CH4_NETMOD", "ofi")
        libfabric.choose()
    # Slurm names the granted GPUs in all three. ROCm would apply one list to the result of another.
    granted = os.environ.get("ROCR_VISIBLE_DEVICES")
    if granted and _AMD_DRIVER.exists():
        for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
            if os.environ.get(name) == granted:
                del os.environ[name]
    for name in GPU_LISTS:
        wanted = os.environ.pop(FOR_THE_TASK + name, None)
        if wanted is not None:
            os.environ[name] = _granted_among(wanted, name)
    # On ROCm the allocator's support for this depends on the build.
    if not _AMD_DRIVER.exists():
        _let_segments_expand()


def _granted_among(wanted: str, name: str) -> str:
    """Keep those of the wanted GPUs that Slurm has given to this task, in their order."""
    granted = os.environ.get(name, "").split(",")
    listed = [gpu.strip() for gpu in wanted.split(",")]
    if not all(gpu.isdigit() for gpu in [*listed, *granted]):
        return wanted
    kept = [gpu for gpu in listed if gpu in granted]
    if not kept:
        raise InputError(
            f"slurm.env: {name} names none of the GPUs that Slurm has granted "
            f"({','.join(granted)}). Leave it out."
        )
    return ",".join(kept)


def _let_segments_expand() -> None:
    """Turn on the CUDA allocator's expandable segments, unless the user has chosen otherwise.

    Micro-batches of changing lengths leave GiBs unusable between segments of fixed sizes.
    """
    in_use = [name for name in _ALLOCATOR_SETTINGS if name in os.environ]
    name = in_use[0] if in_use else _ALLOCATOR_SETTINGS[0]
    settings = os.environ.get(name, "")
    if "expandable_segments" not in settings and "backend" not in settings:
        os.environ[name] = f"{settings},expandable_segments:True".lstrip(",")


def _private_folder() -> Path:
    """Make a folder for the caches. Code is loaded from it, so no one else may have made it."""
    folder = Path(tempfile.gettempdir(), f"rankshift-cache-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    facts = folder.lstat()
    is_ours = facts.st_uid == os.getuid() and not facts.st_mode & 0o077
    return folder if is_ours else Path(tempfile.mkdtemp(prefix="rankshift-cache-"))
