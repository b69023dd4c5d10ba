"""Makes a compute node's process fit to work in, before torch is imported."""

import importlib.metadata
import os
import resource
import tempfile
from pathlib import Path

# Their defaults lie in the home folder, which all nodes share and some cannot write to.
_CACHES = (
    "CUDA_CACHE_PATH",
    "FLASHINFER_WORKSPACE_BASE",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "VLLM_CACHE_ROOT",
    "VLLM_CONFIG_ROOT",
)
_AMD_DRIVER = Path("/dev/kfd")


def prepare() -> None:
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
        # A process has one libfabric, and FI_PROVIDER binds all its users. So where the site's
        # own is the one that loads, NCCL's plugin must stay free to choose the fast network.
        folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
        if not any(os.path.exists(os.path.join(f, "libfabric.so.1")) for f in folders):
            os.environ.setdefault("FI_PROVIDER", "tcp")
    # Slurm names the granted GPUs in all three. ROCm would apply one list to the result of another.
    if _AMD_DRIVER.exists() and (granted := os.environ.get("ROCR_VISIBLE_DEVICES")):
        for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
            if os.environ.get(name) == granted:
                del os.environ[name]


def _private_folder() -> Path:
    """Compiled code is loaded from here, so it must not be a folder that someone else has made."""
    folder = Path(tempfile.gettempdir(), f"rankshift-cache-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    facts = folder.lstat()
    is_ours = facts.st_uid == os.getuid() and not facts.st_mode & 0o077
    return folder if is_ours else Path(tempfile.mkdtemp(prefix="rankshift-cache-"))
