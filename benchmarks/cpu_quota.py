"""Holds a process to a share of a core, so that time it leaves idle is lost, as a GPU's is."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PERIOD_US = 10_000


@contextmanager
def quotas(count: int, share: float) -> Iterator[list[Path]]:
    """Make that many control groups. This needs root."""
    version_1 = Path("/sys/fs/cgroup/cpu")
    root = version_1 if (version_1 / "cpu.cfs_quota_us").exists() else version_1.parent
    if not os.access(root, os.W_OK):
        sys.exit(f"more ranks than cores need CPU quotas, and so write access to {root}")
    groups = [root / f"rankshift-{os.getpid()}-{number}" for number in range(count)]
    try:
        for group in groups:
            group.mkdir()
            if root == version_1:
                (group / "cpu.cfs_period_us").write_text(str(_PERIOD_US))
                (group / "cpu.cfs_quota_us").write_text(str(round(share * _PERIOD_US)))
            else:
                (group / "cpu.max").write_text(f"{round(share * _PERIOD_US)} {_PERIOD_US}")
        yield groups
    finally:
        for group in filter(Path.exists, groups):
            group.rmdir()


def enter(group: Path) -> None:
    """Put this process, and all that it starts, under the group's quota."""
    (group / "cgroup.procs").write_text(str(os.getpid()))
