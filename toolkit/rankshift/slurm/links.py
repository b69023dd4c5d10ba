"""For `rankshift doctor`: times a sum over ranks, on the kind of group that a job would use."""

import time
from contextlib import closing
from statistics import median
from typing import Any

import torch

from rankshift.comm.tensor_group import TensorGroup
from rankshift.comm.world import World
from rankshift.device import Device

_TIMEOUT_S = 120


def time_links(device: Device) -> dict[str, Any]:
    """Time a sum within each node, and between nodes.

    All ranks call it. They send at once, as they do in an update.
    """
    with closing(World()) as world:
        device.configure(threads=1, reproducible=False)
        nodes = [place.node for place in world.places]
        local_ranks = [nodes[:rank].count(node) for rank, node in enumerate(nodes)]
        found: dict[str, Any] = {"backend": "NCCL" if device.backend == "nccl" else "gloo"}
        with closing(TensorGroup(world, device, _TIMEOUT_S)) as tensors:
            for where, keys in (("in a node", nodes), ("between nodes", local_ranks)):
                members = [rank for rank, key in enumerate(keys) if key == keys[world.rank]]
                world.barrier()
                found[where] = _rate(tensors, members, device) if len(members) > 1 else None
            found["network"] = tensors.network
        return found


def _rate(tensors: TensorGroup, members: list[int], device: Device) -> float:
    """Bytes a second that each rank sends, which NCCL's own tests call the bus bandwidth."""
    group = tensors.among(members)
    seconds = []
    values = torch.zeros(4 * device.block_elements, device=device.wire)
    for _ in range(6):
        began = time.perf_counter()
        group.allreduce([values]).wait()
        values[0].item()
        seconds.append(time.perf_counter() - began)
    group.shutdown()
    sent_bytes = 2 * (1 - 1 / len(members)) * values.nbytes
    # The first sum also makes the connections.
    return sent_bytes / median(seconds[1:])
