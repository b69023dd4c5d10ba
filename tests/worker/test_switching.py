"""A long run of role changes leaks nothing."""

import json
from pathlib import Path

import pytest

import jobs

WATCHER = """
import json, sys, psutil, rankshift
from rankshift.worker import job
from rankshift.comm import world

created, seen = [], []
create, save_if_due = world.RoleCommunicators._create, job.Job._save_if_due
world.RoleCommunicators._create = lambda *args: created.append(1) or create(*args)

def watch(self, updates):
    me = psutil.Process()
    switches = sum(span.name == "switch" for span in self.timeline.spans)
    seen.append((switches, me.memory_info().rss, me.num_fds(), len(created)))
    save_if_due(self, updates)

job.Job._save_if_due = watch
rankshift.run(sys.argv[1])
with open(f"{sys.argv[1]}.{world.MPI.COMM_WORLD.rank}.seen", "w") as file:
    json.dump(seen, file)
"""


@pytest.mark.long
def test_memory_files_and_communicators_do_not_grow_over_200_switches(make_config):
    config = make_config(
        "steps=130",
        "ranks.policy=colocated",
        "rollout={prompts_per_step: 4, max_new_tokens: 2}",
        "offload.subgroup_size=auto",
        "scoring.processes=1",
        "checkpoint.every=1000",
    )
    path = jobs.config_file(config)
    status, output = jobs.finish(jobs.start_python(2, "-c", WATCHER, path))
    assert status == 0, output
    for rank in (0, 1):
        seen = json.loads(Path(f"{path}.{rank}.seen").read_text())
        switches, memory, files, communicators = (
            b - a for a, b in zip(seen[19], seen[-1], strict=True)
        )
        print(f"rank {rank}: {switches=} {memory=} {files=} {communicators=}")
        assert switches >= 200
        assert memory < 4 * 2**20
        # Rank 0 may be caught with a metrics file open.
        assert files <= 1
        # One for both ranks together, and one for this rank alone.
        assert seen[-1][3] <= 2
