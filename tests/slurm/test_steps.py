"""The batch script's steps on a real Slurm, with small programs in the place of the ranks."""

import json
import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import jobs
import rankshift
import released_runs
import slurm_cluster
from rankshift.launch import gpus
from rankshift.slurm import status, submit
from rankshift.storage import attempts
from rankshift.storage.run_folder import RunFolder
from slurm_cluster import ask, wait_until

pytestmark = pytest.mark.slurm


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with slurm_cluster.running(3):
        yield


@pytest.fixture(autouse=True)
def an_empty_queue(cluster):
    yield
    for job in ask("squeue", "-h", "-o", "%i").split():
        ask("scancel", job)


def executable(path, text):
    path.write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)
    return path


def about(job, field):
    return re.search(rf"\b{field}=(\S+)", ask("scontrol", "show", "job", job))[1]


def wait_for_the_end(job):
    wait_until(lambda: not ask("squeue", "-h", "-j", job), 120)
    return about(job, "JobState")


def refusal_for(config, node):
    """What rank 0 prints when that node's GPU is gone."""
    with pytest.raises(rankshift.InputError) as error:
        gpus.check(config, ["n1", node], ["a", None])
    return f"echo {shlex.quote(f'error: {error.value}')} >&2; exit 2"


def start_own_script(config, folder, task, *options):
    """Queue a script with `batch-loop`. Each call of srun leaves a line in `calls`."""
    (folder / "bin").mkdir()
    real = shutil.which("srun")
    executable(folder / "bin/srun", f'echo "${{*:1:9}}" >> {folder}/calls; exec {real} "$@"')
    executable(folder / "task", task)
    loop = f'eval "$({jobs.RANKSHIFT} batch-loop {jobs.config_file(config)})"'
    script = executable(folder / "script", f"PATH={folder}/bin:$PATH\n{loop}\nsrun ./task")
    where = f"--chdir={folder}", f"--output={folder}/log", "--open-mode=append"
    return ask("sbatch", "--parsable", "--no-kill", *where, *options, script).strip()


def test_a_job_that_counts_gpus_for_the_whole_is_guarded_restarts_and_leaves_a_bad_node_out(
    make_config, tmp_path
):
    config = make_config("slurm={nodes: 3, min_nodes: 2}")
    task = f"""
    case $(grep -c ./task calls) in
    1) until [ -e go ]; do sleep 0.2; done; exit 1;;
    2) {refusal_for(config, "n3")};;
    3) echo "$SLURMD_NODENAME:$CUDA_VISIBLE_DEVICES" >> seen;;
    esac"""
    job = start_own_script(config, tmp_path, task, "--nodes=3", "--gpus=6", "--ntasks-per-gpu=1")

    def guards():
        return re.findall(r"(\S+) rankshift-guard (\S+)", ask("squeue", "-hs", "-o", "%i %j %N"))

    wait_until(lambda: sorted(node for _, node in guards()) == ["n2", "n3"])
    wait_until(lambda: sum(p.name() == "sleep" for p in slurm_cluster.processes_on("n2")) == 3)
    ask("scancel", "--signal=KILL", next(step for step, node in guards() if node == "n2"))
    log = tmp_path / "log"
    wait_until(lambda: "warning: the guard on n2 has ended" in log.read_text())
    (tmp_path / "go").touch()
    assert wait_for_the_end(job) == "COMPLETED", log.read_text()
    assert log.read_text().count("the guard on") == 1
    assert "n3 has lost a GPU, and is left out" in log.read_text()
    assert sorted((tmp_path / "seen").read_text().split()) == ["n1:0", "n1:1", "n2:0", "n2:1"]
    calls = (tmp_path / "calls").read_text().splitlines()
    assert ["--overlap" in call for call in calls if "./task" in call] == [False] * 3
    assert sum("printenv" in call for call in calls) == 2


def test_a_job_that_cannot_spare_a_bad_node_is_requeued_and_does_not_get_it_again(
    make_config, tmp_path
):
    config = make_config()
    task = f'[ "$SLURM_JOB_NODELIST" != "n[1-2]" ] || {{ {refusal_for(config, "n2")}; }}'
    job = start_own_script(config, tmp_path, task, "--nodes=2", "--gpus=2", "--requeue")
    assert wait_for_the_end(job) == "COMPLETED", (tmp_path / "log").read_text()
    assert (about(job, "Restarts"), about(job, "ExcNodeList")) == ("1", "n2")
    assert about(job, "NodeList") == "n[1,3]"
    (failure, _) = attempts.read(RunFolder(config.output))
    assert failure["cause"].startswith("GPUs are missing on n2")


SHOW = """
import json, os
from rankshift.launch import node
node.prepare()
print(json.dumps(dict(os.environ)))
"""


@pytest.mark.parametrize(("gpus_per_node", "visible"), [(2, "1,0"), (0, "")])
def test_a_task_has_the_configs_gpus_and_the_login_nodes_settings(
    make_config, tmp_path, monkeypatch, gpus_per_node, visible
):
    monkeypatch.setenv("SLURM_NETWORK", "disable_rdzv_get")
    monkeypatch.setenv("SLURM_HINT", "nomultithread")
    monkeypatch.setenv("MY_TOKEN", "it's a s3cret")
    python = executable(tmp_path / "python", f"exec {sys.executable} -c {shlex.quote(SHOW)}")
    slurm = {
        "gpus_per_node": gpus_per_node,
        "cpus_per_task": 1,
        "python": str(python),
        "env": {"CUDA_VISIBLE_DEVICES": "3,2,1,0", "TOKEN": {"from_env": "MY_TOKEN"}},
    }
    config = make_config(f"slurm={json.dumps(slurm)}")
    (job,) = submit.Submission([config]).send([None])
    assert wait_for_the_end(job) == "COMPLETED"
    seen = json.loads(RunFolder(config.output).job_log.read_text().splitlines()[-1])
    assert seen["TOKEN"] == "it's a s3cret"
    written = jobs.snapshot(config.output)
    holders = [path for path, (content, _) in written.items() if b"s3cret" in content]
    # Those are where the tasks have printed it.
    assert {path.resolve().suffix for path in holders} == {".out"}
    assert seen["CUDA_VISIBLE_DEVICES"] == visible
    assert (seen["SLURM_NETWORK"], seen["SLURM_HINT"]) == ("disable_rdzv_get", "nomultithread")


def check_it_has_stopped_at_once(job, root, before):
    assert wait_for_the_end(job) == "FAILED"
    assert about(job, "Restarts") == "0"
    folder = RunFolder(root)
    found = status.of_run(folder.root)
    assert found.state == "failed"
    assert re.search("queued under another rankshift .* Submit it again", found.cause)
    assert found.cause in folder.job_log.read_text()
    assert folder.job_log.read_text().count(" - Starting with ") == 1
    after = jobs.snapshot(folder.root)
    new = {
        path for path in after.keys() - before.keys() if "slurm" not in str(path.relative_to(root))
    }
    assert new == {folder.failure}
    assert {path: after[path] for path in before} == before


def test_a_job_stops_at_once_when_rankshift_has_changed_since_it_was_queued(
    make_config, monkeypatch
):
    config = make_config("slurm.gpus_per_node=0")
    monkeypatch.setattr(rankshift, "__version__", "0.0.7")
    (job,) = submit.Submission([config]).send([None])
    check_it_has_stopped_at_once(job, Path(config.output), {})
    assert "(0.0.7)" in RunFolder(config.output).failure.read_text()
    assert stat.S_IMODE(RunFolder(config.output).job_log.stat().st_mode) == 0o600


AS_THE_RELEASE = """
import sys, rankshift
from pathlib import Path
from rankshift.slurm import submit

folder, single, *cells = sys.argv[1:]
assert rankshift.__file__.startswith(folder)
print(*submit.Submission([rankshift.load_config(single)]).send([{}]))
array = submit.Submission([*map(rankshift.load_config, cells)], Path(folder, "sweep"), 2)
print(*array.send([{}, {}]))
"""


def test_the_jobs_that_the_release_has_queued_stop_at_once_and_say_to_submit_again(tmp_path):
    if not released_runs.is_known(released_runs.LATEST):
        pytest.skip("this checkout lacks the release's commit")
    release = tmp_path / "release"
    env = os.environ | released_runs.unpack(released_runs.LATEST, release)
    base = {
        "steps": 2,
        "model": {"name": "some/model"},
        "data": {"path": "some.jsonl"},
        "rewards": "gsm8k",
        "slurm": {"gpus_per_node": 0, "sbatch_options": ["--hold"]},
    }
    roots = [tmp_path / "run", tmp_path / "sweep/seed=0", tmp_path / "sweep/seed=1"]
    configs = [tmp_path / f"{root.name}.yaml" for root in roots]
    for root, config in zip(roots, configs, strict=True):
        config.write_text(json.dumps(base | {"output": str(root)}))
    command = [sys.executable, "-c", AS_THE_RELEASE, tmp_path, *configs]
    queued = subprocess.check_output(command, env=env, text=True).split()
    # The upgrade.
    shutil.rmtree(release)
    snapshots = list(map(jobs.snapshot, roots))
    ask("scontrol", "release", ",".join(queued))
    for job, root, before in zip(queued, roots, snapshots, strict=True):
        check_it_has_stopped_at_once(job, root, before)
