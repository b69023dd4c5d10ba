"""The memory and threads that this process may use: the machine's, or less in Slurm's cgroup."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def gib(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"


def physical_bytes() -> int:
    return _meminfo("MemTotal")


def total_bytes() -> int:
    total = physical_bytes()
    for limit, _ in _cgroups():
        total = min(total, limit)
    return total


def available_bytes() -> int:
    available = _meminfo("MemAvailable")
    for limit, used in _cgroups():
        available = min(available, limit - used)
    return available


def shared_memory_bytes() -> int:
    """The room in /dev/shm, where MPI puts a node's weight store."""
    return shutil.disk_usage("/dev/shm").free


def thread_limits() -> dict[str, int]:
    """Each limit on this node's threads, by the file that holds it."""
    paths = [Path("/proc/sys/kernel", name) for name in ("pid_max", "threads-max")]
    paths += [folder / "pids.max" for folder, _ in _cgroup_folders("pids")]
    limits = {}
    for path in paths:
        with suppress(OSError, ValueError):
            limits[str(path)] = int(path.read_text())
    return limits


def _meminfo(name: str) -> int:
    found = re.search(rf"^{name}:\s+(\d+) kB", Path("/proc/meminfo").read_text(), re.MULTILINE)
    assert found
    return 1024 * int(found[1])


def _cgroups() -> list[tuple[int, int]]:
    """The limit and the use, without page cache, of each control group around this process."""
    groups = []
    for folder, is_version_1 in _cgroup_folders("memory"):
        limit_file = "memory.limit_in_bytes" if is_version_1 else "memory.max"
        # A group without a limit has no such file, or one that says "max".
        with suppress(OSError, ValueError):
            stat = (folder / "memory.stat").read_text()
            amounts = re.findall(r"^(?:anon|total_rss) (\d+)", stat, re.MULTILINE)
            used = sum(map(int, amounts))
            limit = int((folder / limit_file).read_text())
            groups.append((limit, used))
    return groups


def _cgroup_folders(controller: str) -> Iterator[tuple[Path, bool]]:
    """This process's control group and those around it, each with whether it is of version 1."""
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", controller):
            own = Path(path.lstrip("/"))
            for part in (own, *own.parents):
                yield _CGROUPS / controllers / part, bool(controllers)
