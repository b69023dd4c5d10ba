"""The job's ranks: where each one is, and the ways in which they talk as a whole.

MPI's blocking calls spin on a core while they wait, so every long wait here sleeps instead.
"""

import copy
import os
import socket
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mpi4py import MPI

from rankshift.errors import InputError
from rankshift.processes import allowed_cores, launched_tasks

T = TypeVar("T")


SHARED_MEMORY = "/dev/shm"
NODE_STORE_PREFIX = "rankshift_node_store_"


def sleep_until(poll: Callable[[], T | None], longest_pause_s: float = 1e-3) -> T:
    """Poll often while the wait is young, and then less often."""
    pause_s = 1e-4
    while True:
        # MPICH often needs one call to move a message along and a second to see it.
        result = poll() or poll()
        if result:
            return result
        time.sleep(pause_s)
        pause_s = min(1.5 * pause_s, longest_pause_s)


class Place(NamedTuple):
    """Where a rank runs."""

    host: str
    node: str
    cores: frozenset[int]
    pid: int
    pid_space: str


class World:
    """All ranks of the job, with their places and their MPI communicators."""

    def __init__(self) -> None:
        tasks = launched_tasks()
        size = MPI.COMM_WORLD.size
        if tasks and tasks != size:
            raise InputError(
                f"the launcher started {tasks} tasks, and MPI sees {size}. They use different "
                "interfaces: start with `srun --mpi=pmi2` for MPICH, or `srun --mpi=pmix` for "
                "Open MPI."
            )
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise InputError("this MPI library lacks MPI_THREAD_MULTIPLE, which rankshift needs.")
        self.comm = MPI.COMM_WORLD.Dup()
        self.rank = self.comm.rank
        self.size = size
        host = socket.gethostname()
        here = Place(
            host=host,
            # Slurm nodes can share a host, as a test cluster's do.
            node=os.environ.get("SLURMD_NODENAME", host),
            cores=allowed_cores(),
            pid=os.getpid(),
            pid_space=f"{host} {os.readlink('/proc/self/ns/pid')}",
        )
        self.places = self.allgather(here)
        nodes = [place.node for place in self.places]
        self.node = MPI.Intracomm(self.comm.Split(nodes.index(here.node), self.rank))
        self.nodes = len(set(nodes))
        self.hosts = len({place.host for place in self.places})
        ranks_of: dict[str, list[int]] = {}
        for rank, node in enumerate(nodes):
            ranks_of.setdefault(node, []).append(rank)
        self.ranks_by_node = list(ranks_of.values())
        self.barrier()
        _unlink_mpich_segments()
        _remove_abandoned_windows()

    @property
    def cores_per_rank(self) -> int:
        """This rank's share of the cores that it is allowed."""
        here = self.places[self.rank]
        sharing = [
            each for each in self.places if each.host == here.host and each.cores & here.cores
        ]
        granted = int(os.environ.get("SLURM_CPUS_PER_TASK", len(here.cores)))
        return max(1, min(granted, len(here.cores) // len(sharing)))

    def name(self, rank: int) -> str:
        """Name a rank for a message. slurm/restart.py reads the node from that name."""
        if self.nodes > 1:
            return f"rank {rank} on {self.places[rank].node}"
        return f"rank {rank}"

    def pid_of(self, rank: int) -> int | None:
        """Return a rank's process id, or None if this rank cannot see that process."""
        other = self.places[rank]
        return other.pid if other.pid_space == self.places[self.rank].pid_space else None

    def aside(self) -> "World":
        """Return a copy for another thread, with a `comm` of its own that the caller must free."""
        twin = copy.copy(self)
        twin.comm = self.comm.Dup()
        return twin

    def barrier(self) -> None:
        sleep_until(self.comm.Ibarrier().Test)

    def allgather(self, value: T) -> list[T]:
        self.barrier()
        return self.comm.allgather(value)

    def gather(self, value: T) -> list[T]:
        """Return all ranks' values on rank 0, and an empty list elsewhere."""
        self.barrier()
        return self.comm.gather(value) or []

    def broadcast(self, value: Any) -> Any:
        self.barrier()
        return self.comm.bcast(value)

    def close(self) -> None:
        self.node.Free()
        self.comm.Free()


def _unlink_mpich_segments() -> None:
    """Remove the names of the shared memory that MPICH has mapped into this process.

    MPICH 5.0 leaves them behind when it is killed, and a later job with the name then fails.
    """
    for mapping in Path("/proc/self/maps").read_text().splitlines():
        path = mapping.split()[-1]
        if path.startswith("/dev/shm/mpich_shm_"):
            with suppress(FileNotFoundError):
                os.unlink(path)


def _remove_abandoned_windows() -> None:
    """Remove the shared memory that this user's killed jobs have left behind.

    MPICH's windows and our node store have names for a moment. A kill just then leaves them.
    """
    folder = Path(SHARED_MEMORY)
    for path in [*folder.glob("mpich_shar_tmp*"), *folder.glob(f"{NODE_STORE_PREFIX}*")]:
        with suppress(OSError):
            facts = path.stat()
            if facts.st_uid == os.getuid() and facts.st_mtime < time.time() - 60:
                path.unlink()


class RoleCommunicators:
    """A communicator for each set of ranks that has held a role, made once.

    Every rank asks for every set, in the same order, so all drop the same one when there are more
    than MPI has room for.
    """

    def __init__(self, world: World, capacity: int = 64) -> None:
        self._world = world
        self._capacity = capacity
        self._cache: OrderedDict[tuple[int, ...], MPI.Intracomm | None] = OrderedDict()

    def of(self, members: tuple[int, ...]) -> MPI.Intracomm | None:
        """Return the members' communicator, or None on other ranks. Only members wait for it."""
        if members not in self._cache:
            self._cache[members] = self._create(members) if self._world.rank in members else None
            self._trim(self._capacity)
        self._cache.move_to_end(members)
        return self._cache[members]

    def close(self) -> None:
        self._trim(0)

    def _create(self, members: tuple[int, ...]) -> MPI.Intracomm:
        everyone = self._world.comm.Get_group()
        group = everyone.Incl(members)
        comm = self._world.comm.Create_group(group)
        group.Free()
        everyone.Free()
        return comm

    def _trim(self, size: int) -> None:
        while len(self._cache) > size:
            _, comm = self._cache.popitem(last=False)
            if comm:
                comm.Free()
