"""How much memory this process may use: the machine's, or less where Slurm's cgroup says so."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def gib(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"


def total_bytes() -> int:
    return min([_meminfo("MemTotal"), *(limit for limit, _ in _cgroups())])


def available_bytes() -> int:
    return min([_meminfo("MemAvailable"), *(limit - used for limit, used in _cgroups())])


def shared_memory_bytes() -> int:
    """The room in /dev/shm, where MPI puts a node's weight store."""
    return shutil.disk_usage("/dev/shm").free


def _meminfo(name: str) -> int:
    found = re.search(rf"^{name}:\s+(\d+) kB", Path("/proc/meminfo").read_text(), re.MULTILINE)
    assert found
    return 1024 * int(found[1])


def _cgroups() -> list[tuple[int, int]]:
    """The limit and the use, without page cache, of each control group around this process."""
    groups = []
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        own = Path(path.lstrip("/"))
        limit = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (_CGROUPS / controllers / part for part in (own, *own.parents)):
            # A group without a limit has no such file, or one that says "max".
            with suppress(OSError, ValueError):
                stat = (folder / "memory.stat").read_text()
                used = re.findall(r"^(?:anon|total_rss) (\d+)", stat, re.MULTILINE)
                groups.append((int((folder / limit).read_text()), sum(map(int, used))))
    return groups
