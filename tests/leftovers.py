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
    if left := _unmapped(set(os.listdir("/dev/shm")) - before):
        # Another suite's job may have been starting or ending.
        time.sleep(2)
    assert not _unmapped(left & set(os.listdir("/dev/shm")))
