"""The one job-wide NCCL or gloo group on which tensors travel. Resizes never touch it."""

import ipaddress
import os
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankshift.comm import network
from rankshift.comm.shard_group import connect
from rankshift.comm.world import World
from rankshift.device import Device
from rankshift.offload.subgroups import IN_FLIGHT, Subgroup
from rankshift.printing import log

Tensors = Callable[[Subgroup], torch.Tensor]
Arrivals = Iterator[tuple[Subgroup, torch.Tensor]]


def _fast_name(host: str) -> str:
    """Return the name of a host's fast interface. At some sites that has a suffix."""
    name, dot, domain = host.partition(".")
    return name + os.environ.get("RANKSHIFT_HOST_SUFFIX", "") + dot + domain


def own_address(here: str, hosts: Iterable[str]) -> str:
    """Return the address at which the other hosts reach this one."""
    other = next((host for host in hosts if host != here), None)
    if not other:
        return "127.0.0.1"
    address = socket.gethostbyname(_fast_name(here))
    if not ipaddress.ip_address(address).is_loopback:
        return address
    # Debian and Ubuntu give a host's own name 127.0.1.1. Ask for the route; nothing is sent.
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((socket.gethostbyname(_fast_name(other)), 9))
        return route.getsockname()[0]


def _warn_of_sockets(world: World, own: network.Network) -> None:
    """Warn on rank 0 if NCCL uses sockets between nodes. All ranks must call it.

    That is no error, since some clusters have nothing faster.
    """
    networks = world.gather(own)
    slow = [rank for rank, each in enumerate(networks) if each.is_sockets]
    if slow:
        nodes = {world.places[rank].node for rank in slow}
        log.warning(
            f"NCCL has fallen back to sockets on {len(nodes)} of {world.nodes} nodes, such as "
            f"{min(nodes)}. That is far slower than InfiniBand, Slingshot or EFA. "
            f"{networks[slow[0]].remedy}"
        )


class TensorGroup:
    def __init__(self, world: World, device: Device, timeout_s: float) -> None:
        self._device = device
        self._rank = world.rank
        self._size = world.size
        self.moved_bytes = 0
        """The bytes that this rank has sent and received so far."""
        self._timeout = timedelta(seconds=timeout_s)
        if world.hosts == 1:
            # For the groups that vLLM and DeepSpeed make.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        hosts = [place.host for place in world.places]
        self._address = own_address(hosts[world.rank], hosts)
        listener = None
        if world.rank == 0:
            # The system picks the port, so jobs on one host cannot collide.
            listener = socket.create_server((self._address, 0), backlog=world.size)
        host, port = world.broadcast(listener.getsockname() if listener else None)
        self._store = dist.TCPStore(
            host,
            port,
            is_master=listener is not None,
            timeout=self._timeout,
            master_listen_fd=listener.detach() if listener else None,
        )
        self.network = network.Network()
        """The network that NCCL uses between nodes."""
        if device.backend == "nccl" and world.nodes > 1:
            self.network = network.observe(self._connect)
            _warn_of_sockets(world, self.network)
        else:
            self._make_group()

    def _make_group(self) -> None:
        self._group = self._device.process_group(
            self._store, self._rank, self._size, self._address, self._timeout
        )

    def _connect(self) -> None:
        """Make the group and use it, since NCCL chooses its network at the first collective."""
        self._make_group()
        self.barrier()

    def reduce_to_owners(self, subgroups: Iterable[Subgroup], share: Tensors) -> Arrivals:
        """Yield each subgroup with a tensor which, on its owner, sums all ranks' shares."""
        moving: deque[tuple[Subgroup, torch.Tensor, Any]] = deque()

        def land(leave: int) -> Arrivals:
            while len(moving) > leave:
                subgroup, tensor, work = moving.popleft()
                work.wait()
                yield subgroup, tensor

        for subgroup in subgroups:
            tensor = self.on_wire(share(subgroup))
            options = dist.ReduceOptions()
            options.rootRank = subgroup.owner
            moving.append((subgroup, tensor, self._group.reduce([tensor], options)))
            self.moved_bytes += tensor.nbytes * min(2, self._size - 1)
            yield from land(leave=IN_FLIGHT - 1)
        yield from land(leave=0)

    def on_wire(self, values: torch.Tensor) -> torch.Tensor:
        """Return these values on the device from which the group sends."""
        return values.to(self._device.wire)

    def swap(
        self, values: torch.Tensor, to: Mapping[int, int], sources: Mapping[int, int]
    ) -> torch.Tensor:
        """Exchange values all-to-all. All ranks must call it.

        `values` is cut by the counts in `to`, and the result by those in `sources`, in rank order.
        """
        incoming = [sources.get(rank, 0) for rank in range(self._size)]
        outgoing = [to.get(rank, 0) for rank in range(self._size)]
        values = self.on_wire(values)
        received = values.new_empty(sum(sources.values()))
        options = dist.AllToAllOptions()
        self._group.alltoall_base(received, values, incoming, outgoing, options).wait()
        for counts in (incoming, outgoing):
            self.moved_bytes += values.itemsize * (sum(counts) - counts[self._rank])
        return received

    def sum(self, values: list[float]) -> list[float]:
        """Add these values up over all ranks, each in its place."""
        tensor = torch.tensor(values, dtype=torch.float64, device=self._device.wire)
        self._group.allreduce([tensor]).wait()
        return tensor.tolist()

    def among(self, members: Sequence[int]) -> Any:
        """Make a further bare group. Its members must make it and shut it down together."""
        store = dist.PrefixStore(str(members), self._store)
        rank = members.index(self._rank)
        return self._device.process_group(store, rank, len(members), self._address, self._timeout)

    def barrier(self) -> None:
        self.sum([0.0])

    def make_default(self, members: Sequence[int]) -> None:
        """Make these ranks torch's default group, for vLLM, FSDP2 and DeepSpeed."""
        # torch would put the group's own rank numbers before each line of a traceback.
        hook = sys.excepthook
        dist.init_process_group(
            self._device.backend,
            store=dist.PrefixStore(f"cell {members[0]}", self._store),
            rank=members.index(self._rank),
            world_size=len(members),
            timeout=self._timeout,
        )
        sys.excepthook = hook
        assert dist.group.WORLD
        connect(dist.group.WORLD, self._device.wire)

    def close(self) -> None:
        self._group.shutdown()
        del self._group, self._store
