"""What `rankshift doctor` runs in each task. It prints a line of facts, and one of timings."""

import json
import os
import resource
import socket
import sys

from rankshift import host, sandbox
from rankshift.launch import node

MARK = "rankshift-probe "
LINKS_MARK = "rankshift-links "


def main(ranks_per_gpu: int) -> None:
    node.prepare()
    import torch
    from mpi4py import MPI

    from rankshift.device import Device, visible_gpus
    from rankshift.offload.accelerator import accelerator_for

    world = MPI.COMM_WORLD
    name = os.environ.get("SLURMD_NODENAME", socket.gethostname())
    names = world.allgather(name)
    local_rank = names[: world.rank].count(name)
    device = Device(local_rank, ranks_per_gpu)
    accelerator = accelerator_for(device.torch)
    block = torch.zeros(2**24)
    facts = {
        "size": world.size,
        "threads": MPI.Query_thread() == MPI.THREAD_MULTIPLE,
        "node": name,
        "visible_gpus": visible_gpus(),
        "gpu": device.identity,
        "pin_error": accelerator.pin(block) if accelerator else None,
        "memlock": resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
        "shared_bytes": host.shared_memory_bytes(),
        **_try_the_sandbox(),
    }
    print(MARK + json.dumps(facts) + "\n", end="", flush=True)
    # The timings get a line of their own, since a broken network hangs, and the facts must be
    # known even then.
    gpus = world.allgather(device.identity)
    if world.size > 1 and facts["threads"] and (not any(gpus) or _can_talk(gpus, ranks_per_gpu)):
        from rankshift.slurm.links import time_links

        # With a log file of the user's own, NCCL's network would stay unknown.
        os.environ.pop("NCCL_DEBUG_FILE", None)
        os.environ.pop("NCCL_DEBUG", None)
        print(LINKS_MARK + json.dumps(time_links(device)) + "\n", end="", flush=True)


def _try_the_sandbox() -> dict[str, str | None]:
    try:
        return {"sandbox": sandbox.current().runtime, "sandbox_error": None}
    except sandbox.SandboxError as error:
        return {"sandbox": None, "sandbox_error": str(error)}


def _can_talk(gpus: list[str | None], ranks_per_gpu: int) -> bool:
    """Whether every rank has a GPU, and no GPU has more ranks than it may."""
    return all(gpus) and max(map(gpus.count, gpus)) <= ranks_per_gpu


if __name__ == "__main__":
    main(int(sys.argv[1]))
