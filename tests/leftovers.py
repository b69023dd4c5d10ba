"""Shared memory that has outlived its processes, whatever else runs on the machine."""

import os
import time
from contextlib import contextmanager, suppress
from pathlib import Path


def _unmapped(names):
    for maps in Path("/proc").glob("[0-9]*/maps") if names else ():
        with suppress(OSError):
            names = names - {line.rpartition("/")[2] for line in maps.read_text().splitlines()}
    return names


@contextmanager
def none_in_shared_memory():
    before = set(os.listdir("/dev/shm"))
    yield
    left = _unmapped(set(os.listdir("/dev/shm")) - before)
    # A file of another suite's goes away when its test ends. One that was left behind stays.
    deadline = time.monotonic() + 120
    while left and time.monotonic() < deadline:
        time.sleep(1)
        left = _unmapped(left & set(os.listdir("/dev/shm")))
    assert not left, f"left in /dev/shm: {sorted(left)}"
