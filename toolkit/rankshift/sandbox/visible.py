"""What a sandbox shows of its host: the system's programs, and the job's Python."""

import os
import site
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"),
    *("/etc/alternatives", "/etc/hosts", "/etc/ld.so.cache", "/etc/mime.types"),
    # An SDK loads the certificates even for plain HTTP. The private keys lie beside these.
    *("/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust"),
)
# A prefix may be a home or a project folder, so only these parts of it are shown.
_OF_A_PREFIX = ("bin", "lib", "lib64", "include", "pyvenv.cfg")


@cache
def python_paths() -> list[str]:
    """Return what the job's Python needs. The sources of editable packages are not among it."""
    prefixes = [Path(sys.prefix), Path(sys.base_prefix), Path(sys.base_exec_prefix)]
    program = Path(sys.executable)
    while program.is_symlink():
        program = Path(os.path.normpath(program.parent / program.readlink()))
        prefixes.append(program.parents[1])
    parts = [str(prefix / part) for prefix in prefixes for part in _OF_A_PREFIX]
    return [*parts, *_further_packages(), *_library_folders()]


def python_variables() -> dict[str, str]:
    """Return the variables by which a site's modules complete the job's Python."""
    lists = {"PYTHONPATH": _further_packages(), "LD_LIBRARY_PATH": _library_folders()}
    return {name: ":".join(folders) for name, folders in lists.items() if folders}


def _further_packages() -> list[str]:
    """Return the folders of installed packages that lie outside the Python's own prefix."""
    own = site.getsitepackages()
    return [each for each in sys.path if each.endswith("/site-packages") and each not in own]


def _library_folders() -> list[str]:
    folders = map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    return [str(each) for each in folders if each.is_absolute() and each.name in ("lib", "lib64")]


def outermost(paths: Iterable[str]) -> list[str]:
    """Keep the paths that exist and lie in no other. A link's target counts as a path too."""
    existing = [path for path in paths if os.path.exists(path)]
    kept: list[str] = []
    for path in sorted({*existing, *map(os.path.realpath, existing)}):
        if not any(is_within(path, outer) for outer in kept):
            kept.append(path)
    return kept


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")
