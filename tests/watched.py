"""Run under mpiexec, on GPUs or the stand-in: `watched.py CONFIG ...` runs each config in turn.

Each rank writes its GPU's peak, and what that held after each switch, to CONFIG.RANK.
RANKSHIFT_TEST_NODES can name each rank's node.
"""

import gc
import json
import os
import sys
from pathlib import Path

import torch

import rankshift
from rankshift.runtime.worker import Worker

become, rank = Worker.become, int(os.environ["PMI_RANK"])
if nodes := os.environ.get("RANKSHIFT_TEST_NODES"):
    os.environ["SLURMD_NODENAME"] = nodes.split()[rank]


def watch(self, role, version, team=None):
    is_switch = self._role and (role, team) != (self._role, self._team)
    become(self, role, version, team)
    if is_switch:
        held.append((role, torch.cuda.memory_allocated() - before))


Worker.become = watch
before = 0
for config in sys.argv[1:]:
    held = []
    rankshift.run(config)
    seen = {"peak": torch.cuda.max_memory_allocated() - before, "held": held}
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = seen["left"] = torch.cuda.memory_allocated()
    Path(f"{config}.{rank}").write_text(json.dumps(seen))
