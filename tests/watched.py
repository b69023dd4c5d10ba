"""Run under mpiexec, mostly on the stand-in GPU: `watched.py CONFIG ...` runs each config in turn.

Each rank writes its GPU's peak, what that held after each switch, and how many communicators
it has made while it served, to CONFIG.RANK.
RANKSHIFT_TEST_NODES can name each rank's node.
"""

import gc
import json
import os
import sys
from pathlib import Path

import torch
from torch.distributed import distributed_c10d as c10d

import rankshift
from rankshift.worker.loop import Worker

become, rank = Worker.become, int(os.environ["PMI_RANK"])
if nodes := os.environ.get("RANKSHIFT_TEST_NODES"):
    os.environ["SLURMD_NODENAME"] = nodes.split()[rank]


def watch(self, role, version):
    is_switch = self._role and role is not self._role
    become(self, role, version)
    if is_switch:
        held.append((role, torch.cuda.memory_allocated() - before))


def serve(self, serve=Worker.serve):
    made.clear()
    return serve(self)


def count(*arguments, make=c10d._new_process_group_helper, **keywords):
    made.append(None)
    return make(*arguments, **keywords)


Worker.become, c10d._new_process_group_helper, made = watch, count, []
Worker.serve = serve
before = 0
for config in sys.argv[1:]:
    held = []
    rankshift.run(config)
    seen = {"peak": torch.cuda.max_memory_allocated() - before, "held": held, "made": len(made)}
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    before = seen["left"] = torch.cuda.memory_allocated()
    Path(f"{config}.{rank}").write_text(json.dumps(seen))
