"""Keeps large values in their node's shared memory, so that messages need only their addresses.

Each rank writes to a file of its own in /dev/shm, which has no name once its node has opened it.
A rank of that node reads it directly, and any other asks the writer's server thread.
"""

import ctypes
import errno
import itertools
import mmap
import os
import pickle
import tempfile
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rankshift.comm.mail import WorkerMail
from rankshift.comm.messages import Address, Fetch
from rankshift.comm.world import NODE_STORE_PREFIX, SHARED_MEMORY, World
from rankshift.errors import JobError
from rankshift.processes import libc

# FALLOC_FL_KEEP_SIZE and FALLOC_FL_PUNCH_HOLE: give the pages back.
_PUNCH_HOLE = 0x01 | 0x02


class NodeStore:
    """Safe to call from several threads."""

    def __init__(self, world: World, mail: WorkerMail) -> None:
        self._rank = world.rank
        self._mail = mail
        self._end = 0
        self._lock = threading.Lock()
        self._fetches = itertools.count()
        # A kill would leave the names behind, so they exist only while all ranks are here.
        world.barrier()
        with tempfile.NamedTemporaryFile(prefix=NODE_STORE_PREFIX, dir=SHARED_MEMORY) as own:
            paths = world.node.allgather((world.rank, own.name))
            self._files = {rank: os.open(path, os.O_RDWR) for rank, path in paths}
            world.node.Barrier()

    def put(self, data: bytes) -> Address:
        with self._lock:
            address = Address(self._rank, self._end, len(data))
            self._end += _whole_pages(len(data))
        written = 0
        try:
            while written < len(data):
                rest = memoryview(data)[written:]
                written += os.pwrite(self._files[self._rank], rest, address.offset + written)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise JobError(
                f"{SHARED_MEMORY} has no room for the samples that wait to be trained. Enlarge it, "
                "or lower rollout.lag or rollout.prompts_per_step."
            ) from None
        return address

    def put_object(self, value: Any) -> Address:
        return self.put(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))

    def take_objects(self, addresses: Sequence[Address]) -> list[Any]:
        return list(map(pickle.loads, self.fetch(addresses, remove=True)))

    def fetch(self, addresses: Sequence[Address], remove: bool = False) -> list[bytes]:
        """The values at these addresses, on whichever nodes they are."""
        elsewhere = defaultdict(list)
        for address in addresses:
            if address.rank not in self._files:
                elsewhere[address.rank].append(address)
        number = next(self._fetches)
        for rank, own in elsewhere.items():
            self._mail.ask(rank, Fetch(own, remove, self._rank, number))
        found = {each: self._read(each, remove) for each in addresses if each.rank in self._files}
        for rank, own in elsewhere.items():
            found.update(zip(own, self._mail.wait_for_answer(rank, number), strict=True))
        return [found[address] for address in addresses]

    def answer(self, request: Fetch) -> None:
        """Send another node what it has asked for. It does not wait for that to arrive."""
        values = [self._read(address, request.remove) for address in request.addresses]
        self._mail.answer(request.sender, request.number, values)

    def close(self) -> None:
        for descriptor in self._files.values():
            os.close(descriptor)

    def _read(self, address: Address, remove: bool) -> bytes:
        descriptor = self._files[address.rank]
        data = b""
        # One call reads at most 2 GB.
        while len(data) < address.size:
            data += os.pread(descriptor, address.size - len(data), address.offset + len(data))
        if remove:
            start = ctypes.c_int64(address.offset)
            libc.fallocate(descriptor, _PUNCH_HOLE, start, ctypes.c_int64(_whole_pages(len(data))))
        return data


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
