"""What `rankshift doctor` runs in each task. It prints one line of facts."""

import json
import os
import resource
import socket

from rankshift import host
from rankshift.runtime import node

MARK = "rankshift-probe "


def main() -> None:
    node.prepare()
    import torch
    from mpi4py import MPI

    from rankshift.device import Device, visible_gpus
    from rankshift.offload.accelerator import accelerator_for

    world, name = MPI.COMM_WORLD, os.environ.get("SLURMD_NODENAME", socket.gethostname())
    device = Device(world.allgather(name)[: world.rank].count(name))
    accelerator, block = accelerator_for(device.torch), torch.zeros(2**24)
    facts = {
        "size": world.size,
        "threads": MPI.Query_thread() == MPI.THREAD_MULTIPLE,
        "node": name,
        "visible_gpus": visible_gpus(),
        "gpu": device.identity,
        "pin_error": accelerator.pin(block) if accelerator else None,
        "memlock": resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
        "shared_bytes": host.shared_memory_bytes(),
    }
    print(MARK + json.dumps(facts) + "\n", end="", flush=True)


if __name__ == "__main__":
    main()
