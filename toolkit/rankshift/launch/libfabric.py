"""Keeps PyPI's mpich from displacing the libfabric that NCCL's network plugin needs.

A process has one libfabric, the first that loads, and FI_PROVIDER binds all its users. mpich brings
its own, which lacks Slingshot's provider.
"""

import ctypes
import importlib.metadata
import os
import re
import subprocess
import sys

_PLUGINS = ("libnccl-net.so", "libnccl-net-ofi.so", "librccl-net.so")


def choose() -> None:
    """Choose the libfabric that this process will use. Call it before MPI loads."""
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    if any(os.path.exists(os.path.join(folder, "libfabric.so.1")) for folder in folders):
        # The site's own is the one that loads.
        return
    plugins_own = _libfabric_of(_plugins())
    if plugins_own is None:
        # MPI is its only user, and tcp works everywhere.
        os.environ.setdefault("FI_PROVIDER", "tcp")
    elif _suits_mpich(plugins_own):
        ctypes.CDLL(plugins_own)


def _plugins() -> list[str]:
    """List the names under which NCCL and RCCL look for a network plugin."""
    names = []
    for name in os.environ.get("NCCL_NET_PLUGIN", "").split(","):
        if name:
            names += [name, f"libnccl-net-{name}.so"]
    return [*names, *_PLUGINS]


def _libfabric_of(libraries: list[str]) -> str | None:
    found = re.search(r"libfabric\.so\.1 => (/.+) \(0x", _trace(libraries))
    return found[1] if found else None


def _suits_mpich(libfabric: str) -> bool:
    """Whether MPI loads with this libfabric. One older than mpich's own may lack a symbol."""
    installed = importlib.metadata.files("mpich") or []
    mpi = [str(path.locate()) for path in installed if path.name == "libmpi.so.12"]
    return "not found (required by" not in _trace([libfabric, *mpi])


def _trace(libraries: list[str]) -> str:
    """Ask the loader what it would load with these libraries, as `ldd` does. None of them runs."""
    env = os.environ | {"LD_TRACE_LOADED_OBJECTS": "1", "LD_PRELOAD": ":".join(libraries)}
    traced = subprocess.run([sys.executable, "-V"], env=env, capture_output=True, text=True)
    return traced.stdout + traced.stderr
