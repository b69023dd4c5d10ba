"""Processes and disk in the plan: what cannot fit is refused before the run starts."""

import re
import resource
import shutil
from types import SimpleNamespace

import pytest

import jobs
import rankshift
from rankshift import host
from rankshift.models.shape import Shape
from rankshift.preflight import live_processes
from rankshift.preflight.disk_plan import DiskPlan, most_checkpoints
from rankshift.preflight.memory_parts import Machine
from rankshift.preflight.memory_plan import MemoryPlan
from rankshift.storage import files
from rankshift.storage.run_folder import TIMED, RunFolder

ENVIRONMENT = f"tools.environment={jobs.ROOT}/examples/simon/simon.py:Simon"
# Llama 3 70B. At lag 1 in bfloat16 a checkpoint has 14 bytes for each parameter: 988 GB.
LARGE = Shape(
    *(70_600_000_000, 1, 80, 8192, 28672, 128256, 8192, 8192, 1024, True, False, False),
    *(64, 855_654_400, 2_101_354_496, None),
)


def test_every_sample_within_the_lag_or_of_an_evaluation_is_live(make_config):
    sizes = "rollout={prompts_per_step: 4096, samples_per_prompt: 32, lag: 1}"
    assert live_processes.count(make_config(sizes), []) == 0
    assert live_processes.count(make_config(ENVIRONMENT, sizes), []) == 262_144
    assert live_processes.count(make_config(ENVIRONMENT, sizes, "steps=1"), []) == 131_072
    evaluated = make_config(ENVIRONMENT, "eval={path: /held-out.csv, samples_per_prompt: 8}")
    assert live_processes.count(evaluated, [range(500)]) == 4000


def test_environments_that_outgrow_a_nodes_memory_are_refused(make_config, tiny_model):
    def check(nodes):
        machine = Machine(4 * nodes, nodes, has_gpus=True, host_bytes=256 * 2**30)
        MemoryPlan(make_config(ENVIRONMENT), Shape.read(tiny_model()), machine, 262_144).check()

    with pytest.raises(rankshift.InputError, match=r"needs at least 512\.0 GiB.*prompts_per_step"):
        check(nodes=1)
    check(nodes=4)


@pytest.mark.parametrize(("line", "folder"), [("0::/job/step", "job"), ("5:pids:/job", "pids/job")])
def test_environments_that_outnumber_the_jobs_threads_are_refused(
    tmp_path, monkeypatch, line, folder
):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / "pids.max").write_text("500\n")
    (tmp_path / "own").write_text(line)
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    with pytest.raises(rankshift.InputError, match=r"need 800 threads .*pids.max allows 500\."):
        live_processes.check(800, workers=8, nodes=2)
    live_processes.check(800, workers=16, nodes=4)


@pytest.mark.parametrize(
    ("limit", "message"),
    [(resource.RLIMIT_NPROC, "600 threads.*ulimit -u"), (resource.RLIMIT_NOFILE, "150 open files")],
)
def test_environments_that_exceed_the_users_limits_are_refused(monkeypatch, limit, message):
    limits = {resource.RLIMIT_NPROC: -1, resource.RLIMIT_NOFILE: 2**20} | {limit: 100}
    monkeypatch.setattr(resource, "getrlimit", lambda name: (limits[name], limits[name]))
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    with pytest.raises(rankshift.InputError, match=message):
        live_processes.check(300, workers=2, nodes=1)
    live_processes.check(50, workers=2, nodes=1)


@pytest.mark.parametrize("has_clock", [False, True])
@pytest.mark.parametrize("first_step", [0, 7])
@pytest.mark.parametrize(
    ("every", "keep", "keep_every"),
    [(50, 2, None), (1, 3, None), (4, 1, None), (3, 2, 10), (5, 2, 5), (50, 3, 6), (4, 30, None)],
)
def test_the_plan_has_as_many_checkpoints_as_pruning_ever_leaves(
    make_config, first_step, has_clock, every, keep, keep_every
):
    settings = {"every": every, "keep": keep, "keep_every": keep_every or "null"}
    settings["every_minutes"] = 3 if has_clock else "null"
    config = make_config("steps=23", *(f"checkpoint.{k}={v}" for k, v in settings.items()))
    folder = RunFolder(config.output)
    most = 0
    for step in range(first_step + 1, 24):
        is_regular = step == 23 or any(each and step % each == 0 for each in (every, keep_every))
        if is_regular or has_clock:
            folder.checkpoint(step).mkdir(parents=True)
            if not is_regular:
                (folder.checkpoint(step) / TIMED).touch()
            most = max(most, len(folder.checkpoints()))
            folder.prune_checkpoints(keep, keep_every)
    assert most_checkpoints(config, first_step) == most


def with_free(monkeypatch, size_bytes):
    disk = SimpleNamespace(total=10**15, free=size_bytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)


def test_four_checkpoints_of_a_terabyte_are_refused_on_a_smaller_disk(make_config, monkeypatch):
    config = make_config("steps=500")
    with_free(monkeypatch, 4.0e12)
    with pytest.raises(rankshift.InputError, match=r"output: .*4 x checkpoint 3682\.\d GiB, model"):
        DiskPlan(config, LARGE, has_gpus=True).check()
    # With the model's 141 GB.
    with_free(monkeypatch, 4.1e12)
    DiskPlan(config, LARGE, has_gpus=True).check()


@pytest.mark.parametrize(("held", "fits"), [([100, 150, 160], True), ([100, 150], False)])
def test_a_resumed_run_needs_no_room_for_what_it_holds(make_config, monkeypatch, held, fits):
    config = make_config("steps=500")
    for step in held:
        RunFolder(config.output).checkpoint(step).mkdir(parents=True)
    with_free(monkeypatch, 1.2e12)
    plan = DiskPlan(config, LARGE, has_gpus=True)
    if fits:
        plan.check()
    else:
        with pytest.raises(rankshift.InputError, match="2 x checkpoint"):
            plan.check()


def test_a_save_that_was_killed_leaves_room_that_the_restart_can_use(make_config, monkeypatch):
    config = make_config("steps=1")
    with_free(monkeypatch, 0.5e12)
    with pytest.raises(rankshift.InputError, match="1 x checkpoint"):
        DiskPlan(config, LARGE, has_gpus=True).check()
    half = files.partial_path(RunFolder(config.output).checkpoint(1))
    half.mkdir(parents=True)
    with open(half / "rank-00000.safetensors", "wb") as sparse:
        sparse.truncate(700 * 10**9)
    DiskPlan(config, LARGE, has_gpus=True).check()
    shutil.rmtree(half)


TWO_JOBS = """
import sys, rankshift
from rankshift.cli import main

try:
    rankshift.run(sys.argv.pop())
except rankshift.InputError as error:
    print("from Python:", error, flush=True)
main()
"""


def test_a_job_that_cannot_fit_is_refused_before_it_writes(make_config):
    games = f"data.path={jobs.ROOT}/examples/simon/games.csv"
    sizes = "rollout={prompts_per_step: 4096, samples_per_prompt: 32}"
    crowded = make_config(ENVIRONMENT, games, "rewards=[]", sizes)
    endless = make_config("steps=1000000000", "checkpoint.keep_every=1")
    arguments = ["run", jobs.config_file(endless), jobs.config_file(crowded)]
    status, output = jobs.finish(jobs.start_python(1, "-c", TWO_JOBS, *arguments))
    assert status == rankshift.InputError.exit_status, output
    no_room = "each node needs at least 512.0 GiB|262,144 live environments"
    assert re.search(f"from Python: .*({no_room})", output), output
    assert re.search("error: output: .*1000000000 x checkpoint", output), output
    assert not RunFolder(crowded.output).manifest.exists()
    assert not RunFolder(endless.output).manifest.exists()


def test_trajectories_that_may_fill_the_disk_are_named(make_config, monkeypatch, warnings):
    sizes = "rollout={prompts_per_step: 512, samples_per_prompt: 16, max_new_tokens: 8000}"
    with_free(monkeypatch, 4.2e12)
    DiskPlan(make_config("steps=500", sizes), LARGE, has_gpus=True).check()
    (warning,) = warnings
    assert "if every answer is of full length" in warning
