"""A stand-in for CUDA, on which the product's own GPU branches run on a CPU.

A tensor "on the GPU" is a CPU tensor whose storage carries a tag. Like a GPU, the stand-in

- refuses an operation that mixes host and device tensors (`tensors.py`),
- keeps a device for each thread, has a memory limit, and counts its peak and each wait of the host
  (`gpu.py`),
- runs side streams late, and replays a graph's kernels without its Python (`streams.py`,
  `graphs.py`),
- and holds collectives to NCCL's rules (`nccl.py`).

It knows nothing of speed, of fragmentation, or of a kernel's own bugs and scratch memory. Work on
the default stream is done at once, so a side stream that fails to wait for it goes unnoticed.
"""

import os
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

NAME = "stand-in GPU"


def environment(gpus):
    """Under these variables each Python process that may see a GPU gets the stand-in."""
    here = Path(__file__).parent
    path = [str(here / "site"), str(here.parent), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
    }


@contextmanager
def installed(count=1, memory_bytes=16 * 2**30, capability=(9, 0)):
    """Gives the `Gpu` that this process then has. An H100's capability is 9, and an A100's 8."""
    import torch

    from standin import cuda, gpu, kernels, nccl, tensors

    def in_modes(function, *modes):
        def wrapped(*args, **kwargs):
            with ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode())
                return function(*args, **kwargs)

        return wrapped

    both = tensors.Functions, tensors.Operators
    patches = {
        "standin.gpu.current": gpu.Gpu(count, memory_bytes, capability),
        "standin.gpu.thread.device": 0,
        "standin.gpu.thread.stream": None,
        # Modes belong to a thread, and the backward pass starts without the first of them.
        "threading.Thread._bootstrap_inner": in_modes(threading.Thread._bootstrap_inner, *both),
        "torch.autograd._engine_run_backward": in_modes(
            torch.autograd._engine_run_backward, tensors.Functions
        ),
        # This asks for a saved tensor's device from inside a call, where the mode is off.
        "torch.utils.checkpoint._allowed_determinism_checks_to_fns": {
            "default": lambda t: {"shape": t.shape, "dtype": t.dtype, "device": gpu.place_of(t)}
        },
    }
    kernels.register()
    with ExitStack() as stack:
        for target, value in (patches | cuda.patches() | nccl.patches()).items():
            stack.enter_context(mock.patch(target, value, create=True))
        for mode in both:
            stack.enter_context(mode())
        yield gpu.current
