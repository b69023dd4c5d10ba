"""Run under mpiexec: `mishaps.py PLAN` runs each config of a JSON list, with its mishap.

Rank 0 writes how each run ended, and how often it asked to be requeued, to PLAN.out.
"""

import errno
import fcntl
import json
import os
import pkgutil
import signal
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import rankshift

RANK = int(os.environ["PMI_RANK"])
PLACES = {
    "rollout": "rankshift.engines.torch_engine:TorchEngine.step",
    "update": "rankshift.offload.updater:Updater.run",
}


@contextmanager
def signals(config, place, ranks, names):
    """These ranks get the signals in the middle of that work, once two steps are on record."""
    owner, method = PLACES[place].rsplit(".", 1)
    owner, metrics = pkgutil.resolve_name(owner), Path(config["output"], "metrics.jsonl")
    original = getattr(owner, method)

    def interrupted(*arguments):
        if RANK in ranks and metrics.exists() and len(metrics.read_bytes().splitlines()) >= 2:
            while names:
                signal.raise_signal(signal.Signals[names.pop(0)])
        return original(*arguments)

    with mock.patch.object(owner, method, interrupted):
        yield


def no_locks(config):
    return mock.patch.object(fcntl, "lockf", side_effect=OSError(errno.ENOSYS, "no locks"))


@contextmanager
def full_disk(config):
    from rankshift.storage import checkpoints

    def save_half(tensors, path):
        path.write_bytes(b"half")
        Path("/dev/full").write_bytes(b"the rest")

    with mock.patch.object(checkpoints, "save_file", save_half):
        yield


if __name__ == "__main__":
    endings = []
    for config, mishap in json.loads(Path(sys.argv[1]).read_text()):
        with ExitStack() as stack:
            requeue = stack.enter_context(mock.patch("rankshift.slurm.requeue.after_warning"))
            if mishap:
                stack.enter_context(globals()[mishap[0]](config, *mishap[1:]))
            try:
                ending = rankshift.run(config)["steps"]
            except rankshift.JobError as error:
                ending = str(error)
            saved = sorted(os.listdir(Path(config["output"], "checkpoints")))
            endings.append({"ending": ending, "requeues": requeue.call_count, "saved": saved})
        if RANK == 0:
            Path(f"{sys.argv[1]}.out").write_text(json.dumps(endings))
