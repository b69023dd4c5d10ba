"""The one job-wide NCCL or gloo group on which tensors travel. Resizes never touch it."""

import ipaddress
import os
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankshift.device import Device
from rankshift.offload.subgroups import IN_FLIGHT, Subgroup
from rankshift.runtime.world import World
from rankshift.schedule.messages import Team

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


def _end_default_group() -> None:
    """With NCCL this is a collective: it returns only when all of the group's members call it."""
    if dist.is_initialized():
        dist.destroy_process_group()


class TensorGroup:
    def __init__(self, world: World, device: Device, timeout_s: float) -> None:
        self._device, self._rank = device, world.rank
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
        self._found_default_group = dist.is_initialized()
        self._group = device.process_group(self._store, world.rank, world.size, address, timeout)

    def reduce_to_owners(self, subgroups: Iterable[Subgroup], share: Tensors) -> Arrivals:
        """Yield each subgroup with a tensor which, on its owner, sums all ranks' shares."""
        return self._stream(subgroups, share, self._group.reduce, dist.ReduceOptions)

    def broadcast_from_owners(self, subgroups: Iterable[Subgroup], buffer: Tensors) -> Arrivals:
        """Yield each subgroup with its buffer, filled with what its owner's held."""
        return self._stream(subgroups, buffer, self._group.broadcast, dist.BroadcastOptions)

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

    def form_default_group(self, team: Team | None) -> None:
        """Make a team torch's default group. vLLM, which made its own, needs none once it runs."""
        _end_default_group()
        if team is None:
            return
        # Each call would wrap the hook once more.
        hook = sys.excepthook
        dist.init_process_group(
            self._device.backend,
            store=dist.PrefixStore(f"team {team.number}", self._store),
            rank=team.members.index(self._rank),
            world_size=len(team.members),
            timeout=self._timeout,
        )
        sys.excepthook = hook

    def close(self) -> None:
        if not self._found_default_group:
            _end_default_group()
        self._group.shutdown()
        del self._group, self._store

    def _stream(
        self, subgroups: Iterable[Subgroup], tensor_of: Tensors, start: Any, options_type: Any
    ) -> Arrivals:
        moving: deque[tuple[Subgroup, torch.Tensor, Any]] = deque()

        def land(leave: int) -> Arrivals:
            while len(moving) > leave:
                subgroup, tensor, work = moving.popleft()
                work.wait()
                yield subgroup, tensor

        for subgroup in subgroups:
            tensor, options = tensor_of(subgroup).to(self._device.wire), options_type()
            options.rootRank = subgroup.owner
            moving.append((subgroup, tensor, start([tensor], options)))
            yield from land(leave=IN_FLIGHT - 1)
        yield from land(leave=0)
