"""Which MPI library mpi4py loads here, and how each kind is started."""

import functools
import importlib.metadata
import os
import shutil
import subprocess
import sys

from rankshift.errors import InputError
from rankshift.processes import clean_environment

_ASK = """import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(MPI.Get_library_version())"""

# With the wrong plugin, every task becomes rank 0 of 1. MPICH and its other relatives use pmi2.
_SRUN_PLUGINS = {"Open MPI": "pmix", "CRAY MPICH": "cray_shasta", "ParaStation": "pspmix"}


@functools.cache
def library_version() -> str:
    """Ask another process for the MPI library's version, so that this one never loads MPI."""
    command = [sys.executable, "-P", "-c", _ASK]
    asked = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
    if asked.returncode:
        lines = asked.stderr.strip().splitlines()
        reason = lines[-1] if lines else "no message"
        raise InputError(
            f"mpi4py cannot load an MPI library ({reason}). "
            "Load your site's MPI module, or run: pip install mpich"
        )
    return asked.stdout


def srun_plugin(version: str) -> str:
    """Choose the value of `srun --mpi` for the library that has this version text."""
    for name, plugin in _SRUN_PLUGINS.items():
        if name in version:
            return plugin
    return "pmi2"


def local_launcher() -> list[str]:
    """Return the command that starts ranks on this host."""
    version = library_version()
    if "pypi.org/p/mpich" in version:
        # MPICH's usual mpiexec listens on every interface. This one opens no socket.
        installed = importlib.metadata.files("mpich") or []
        return [next(str(path.locate()) for path in installed if path.name == "mpiexec.gforker")]
    # The embedded MPICH's launcher may come first on PATH, and cannot start another library.
    folders = [
        folder
        for folder in os.get_exec_path()
        if not folder.startswith(os.path.join(sys.prefix, ""))
    ]
    launcher = shutil.which("mpiexec", path=os.pathsep.join(folders)) or shutil.which("mpiexec")
    if launcher is None:
        raise InputError("your MPI library has no mpiexec on PATH. Use: srun rankshift run ...")
    if "Open MPI" in version:
        # Left alone, Open MPI ties each rank to one core and refuses more ranks than cores.
        return [launcher, "--oversubscribe", "--bind-to", "none"]
    return [launcher]
