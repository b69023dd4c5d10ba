"""The one job-wide NCCL or gloo group on which tensors travel. Resizes never touch it."""

import ipaddress
import os
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankshift.comm import network
from rankshift.comm.world import World
from rankshift.device import Device
from rankshift.offload.subgroups import IN_FLIGHT, Subgroup
from rankshift.printing import log

Tensors = Callable[[Subgroup], torch.Tensor]
Arrivals = Iterator[tuple[Subgroup, torch.Tensor]]


def _fast_name(host: str) -> str:
    """Some sites reach a node's fast interface under its name with a suffix."""
    name, dot, domain = host.partition(".")
    return name + os.environ.get("RANKSHIFT_HOST_SUFFIX", "") + dot + domain


def own_address(here: str, hosts: Iterable[str]) -> str:
    """The address at which the other hosts reach this one."""
    if not (other := next((host for host in hosts if host != here), None)):
        return "127.0.0.1"
    address = socket.gethostbyname(_fast_name(here))
    if not ipaddress.ip_address(address).is_loopback:
        return address
    # Debian and Ubuntu give a host's own name 127.0.1.1. Ask for the route; nothing is sent.
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((socket.gethostbyname(_fast_name(other)), 9))
        return route.getsockname()[0]


def _warn_of_sockets(world: World, own: network.Network) -> None:
    """All ranks call it, and rank 0 speaks. It is no error: some clusters have nothing faster."""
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
        self._device, self._rank, self._size = device, world.rank, world.size
        self.moved_bytes = 0
        """Sent and received, so far."""
        self._timeout = timeout = timedelta(seconds=timeout_s)
        if world.hosts == 1:
            # For the groups that vLLM and DeepSpeed make.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        hosts = [place.host for place in world.places]
        self._address = address = own_address(hosts[world.rank], hosts)
        # The system picks the port, so jobs on one host cannot collide.
        listener = (
            socket.create_server((address, 0), backlog=world.size) if not world.rank else None
        )
        host, port = world.broadcast(listener and listener.getsockname())
        self._store = dist.TCPStore(
            host,
            port,
            is_master=listener is not None,
            timeout=timeout,
            master_listen_fd=listener.detach() if listener else None,
        )
        self.network = network.Network()
        """What NCCL uses between nodes."""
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
            tensor, options = self.on_wire(share(subgroup)), dist.ReduceOptions()
            options.rootRank = subgroup.owner
            moving.append((subgroup, tensor, self._group.reduce([tensor], options)))
            self.moved_bytes += tensor.nbytes * min(2, self._size - 1)
            yield from land(leave=IN_FLIGHT - 1)
        yield from land(leave=0)

    def on_wire(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self._device.wire)

    def swap(
        self, values: torch.Tensor, to: Mapping[int, int], sources: Mapping[int, int]
    ) -> torch.Tensor:
        """All ranks call it. `values` and the result are cut by these counts, in rank order."""
        counts = [[each.get(rank, 0) for rank in range(self._size)] for each in (sources, to)]
        values = self.on_wire(values)
        received = values.new_empty(sum(sources.values()))
        self._group.alltoall_base(received, values, *counts, dist.AllToAllOptions()).wait()
        self.moved_bytes += values.itemsize * sum(sum(each) - each[self._rank] for each in counts)
        return received

    def sum(self, values: list[float]) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device=self._device.wire)
        self._group.allreduce([tensor]).wait()
        return tensor.tolist()

    def among(self, members: Sequence[int]) -> Any:
        """A further bare group, which its members make and shut down together."""
        store, rank = dist.PrefixStore(str(members), self._store), members.index(self._rank)
        return self._device.process_group(store, rank, len(members), self._address, self._timeout)

    def barrier(self) -> None:
        self.sum([0.0])

    def make_default(self, name: str, members: Sequence[int]) -> None:
        """Make torch's default group. No two in a job may have one name."""
        dist.init_process_group(
            self._device.backend,
            store=dist.PrefixStore(name, self._store),
            rank=members.index(self._rank),
            world_size=len(members),
            timeout=self._timeout,
        )

    def close(self) -> None:
        self._group.shutdown()
        del self._group, self._store
