"""`rankshift submit` on a real Slurm of three nodes, which has no `sacct`."""

import fcntl
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import jobs
import rankshift
import slurm_cluster
import tiny
from rankshift import api
from rankshift.commands import sweep
from rankshift.commands.reproduce import reproduce
from rankshift.slurm import submit
from rankshift.storage import attempts
from rankshift.storage.archives import read_samples
from rankshift.storage.run_folder import RunFolder
from slurm_cluster import ask, wait_until

pytestmark = pytest.mark.slurm
RECORD = '(env; scontrol show step $SLURM_JOB_ID.0) > "$0/env.$SLURM_PROCID"; exec "$@"'
TWO_NODES = "slurm={nodes: 2, gpus_per_node: 0, time: '00:10:00'}"
ON_THREE = (
    "slurm={nodes: 3, gpus_per_node: 0, time: '01:00:00'}",
    f"rewards={tiny.REWARDS}:gated",
    "checkpoint={every: 2, keep: 9}",
)


@pytest.fixture(scope="module", autouse=True)
def without():
    with slurm_cluster.running(3) as without:
        yield without


@pytest.fixture(scope="module")
def local_run(make_config):
    config = make_config("reproducible=true", "ranks.workers=1", "steps=12")
    rankshift.run(config)
    return config


@pytest.fixture
def repeat(make_config):
    """Gives a config that must learn the bits of `local_run`."""
    return partial(make_config, "reproducible=true", "steps=12")


@pytest.fixture
def gate(tmp_path, monkeypatch):
    """Gives a function that lets a run with the `gated` reward go to a step, or two beyond."""
    monkeypatch.setenv("RANKSHIFT_TEST_GATE", str(tmp_path / "gate"))

    def allow(config, steps):
        (tmp_path / "gate").write_text(f"{config.output}/metrics.jsonl\n{steps}")

    return allow


def status(folder):
    code, printed = jobs.cli("status", "--json", folder)
    assert code == 0, printed
    return json.loads(printed)


def events(config):
    return [line["event"] for line in attempts.read(RunFolder(config.output))]


def reaches(config, steps, starts):
    folder = RunFolder(config.output)
    wait_until(
        lambda: events(config).count("start") == starts and len(folder.read_metrics()) >= steps, 180
    )
    time.sleep(1)


def test_a_job_on_two_nodes_learns_the_bits_of_a_local_one(
    repeat, local_run, tmp_path, tiny_model, monkeypatch, capsys
):
    """It is submitted from inside another job, with a model from the hub, in a site's wrapping."""
    snapshot = tmp_path / "hub/models--some--model/snapshots" / (revision := "0" * 40)

    def download(name, with_weights, revision_asked):
        (snapshot.parents[1] / "refs").mkdir(parents=True)
        # As if another tool had moved the branch since.
        (snapshot.parents[1] / "refs/main").write_text("1" * 40)
        return shutil.copytree(tiny_model(), snapshot)

    monkeypatch.setattr("rankshift.models.files._fetch", download)
    for name, value in {
        "SLURM_CPU_BIND": "mask_cpu:0x0",
        "SLURM_ARRAY_JOB_ID": "1",
        "PMIX_RANK": "5",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("BASH_FUNC_module%%", '() { export LOADED="$LOADED $2"; }')
    hub = socket.create_server(("127.0.0.1", 0))
    site = {
        "modules": ["a/1", "b"],
        "env": {
            "ODD": "$(x); 'y'",
            "HF_HUB_CACHE": f"{tmp_path}/hub",
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
        },
        "wrapper": ["sh", "-c", RECORD, str(tmp_path)],
    }
    (tmp_path / "site.yaml").write_text(json.dumps(site))
    output, shape = tmp_path / "it's a $run", ("ranks.workers=3", "slurm.cpus_per_task=4")
    config = repeat(
        TWO_NODES,
        *shape,
        f"output={output}",
        "model.name=some/model",
        f"slurm.site={tmp_path}/site.yaml",
    )
    rankshift.submit(config, wait=True)
    printed = capsys.readouterr().out
    assert "step 12/12" in printed
    assert printed.endswith(f"results are in {output}\n")
    hardware = jobs.read(config, "manifest.json")["hardware"]
    assert (hardware["nodes"], hardware["workers"]) == (2, 3)
    assert jobs.learned(config) == jobs.learned(local_run)
    assert rankshift.submit(config) is None
    assert jobs.read(config, "manifest.json")["config"]["model"]["revision"] == revision
    with hub:
        assert not select.select([hub], [], [], 0)[0], "the job looked the model up"
    assert " CPUs=12 Tasks=3 " in (tmp_path / "env.0").read_text()
    for task in range(3):
        env = (tmp_path / f"env.{task}").read_text().splitlines()
        assert {
            "LOADED= a/1 b",
            "ODD=$(x); 'y'",
            f"SLURM_CONF={os.environ['SLURM_CONF']}",
        } <= set(env)
        assert not {"SLURM_CPU_BIND=mask_cpu:0x0", "SLURM_ARRAY_JOB_ID=1", "PMIX_RANK=5"} & set(env)


@pytest.mark.long
def test_each_gpu_of_the_request_gets_a_rank(repeat, local_run):
    config = repeat(
        "slurm={nodes: 2, gpus_per_node: 2}", "ranks={policy: scripted, script: [1, 3]}"
    )
    rankshift.submit(config, wait=True)
    assert jobs.read(config, "manifest.json")["hardware"]["workers"] == 4
    assert jobs.learned(config) == jobs.learned(local_run)


def about(job, field):
    return re.search(rf"\b{field}=(\S+)", ask("scontrol", "show", "job", job))[1]


def rank_on(node):
    marked = (p for p in slurm_cluster.processes_on(node) if "PMI_RANK" in p.environ())
    return next(process for process in marked if "submitit.core._submit" in process.cmdline())


def test_a_killed_rank_a_frozen_rank_and_a_lost_node_each_cost_a_restart_in_the_allocation(
    repeat, local_run, gate, without
):
    # Shorter than KillWait, in which a killed rank's survivors could blame each other.
    config = repeat(*ON_THREE, "slurm.min_nodes=2", "ranks.silence_seconds=8", "train.shards=2")
    gate(config, 1)
    job = rankshift.submit(config)
    reaches(config, 1, starts=1)
    rank_on("n2").kill()
    wait_until(lambda: "failed" in events(config))
    gate(config, 4)
    reaches(config, 4, starts=2)
    rank_on("n1").suspend()
    wait_until(lambda: events(config).count("failed") == 2)
    gate(config, 7)
    reaches(config, 7, starts=3)
    with without("n3"):
        gate(config, 99)
        submit.wait(config, job, print)
    assert jobs.learned(config) == jobs.learned(local_run)
    assert events(config) == ["start", "failed"] * 3 + ["start"]
    assert (about(job, "JobState"), about(job, "Restarts")) == ("COMPLETED", "0")
    assert attempts.last_start(RunFolder(config.output))["workers"] == 2
    found = status(config.output)
    killed, frozen, lost = (failure["cause"] for failure in found["failures"])
    assert killed.startswith("rank 1 on n2")
    assert frozen.startswith("the job stalled: rank 0 on n1 has been silent")
    assert lost == "n3 stopped answering."
    costs = [failure["seconds"] for failure in found["failures"]]
    held_s = attempts.held_seconds(RunFolder(config.output))
    assert min(costs) > 1
    assert 0 < found["useful_share"] < 1 - sum(costs) / held_s
    assert jobs.cli("report", config.output)[0] == 0
    assert lost in Path(config.output, "report.html").read_text()


@pytest.mark.parametrize(
    ("node", "least"), [("n1", 2), pytest.param("n3", 3, marks=pytest.mark.long)]
)
def test_a_job_comes_back_from_a_warning_and_from_losing_its_batch_node_or_one_too_many(
    repeat, local_run, gate, without, tmp_path, monkeypatch, node, least
):
    # The guards look once a minute.
    monkeypatch.setenv("BASH_FUNC_sleep%%", '() { [ "$1" = 60 ] && command sleep 2; }')
    # Slurm refuses each guard's requeue, as the other guard has always been a moment earlier.
    monkeypatch.setenv(
        "BASH_FUNC_scontrol%%",
        """() {
            if [ "$1" = requeue ]; then
                trap "" TERM
                command scontrol "$@"
            fi
            command scontrol "$@"
        }""",
    )
    rewards = Path(shutil.copy(tiny.REWARDS, tmp_path))
    config = repeat(*ON_THREE, f"rewards={rewards}:gated", f"slurm.min_nodes={least}")
    gate(config, 1)
    job = rankshift.submit(config)
    rewards.write_text("raise SystemExit('edited while the job waited')")
    reaches(config, 1, starts=1)
    assert status(config.output).items() >= {"state": "running", "job": job, "steps": 12}.items()
    ask("scancel", "--signal=USR2", job)
    wait_until(lambda: "requeued" in events(config))
    (saved,) = RunFolder(config.output).checkpoints()[-1:]
    assert saved.name == f"step-{len(jobs.metrics(config)):06d}"

    gate(config, 6)
    reaches(config, 6, starts=2)
    assert about(job, "BatchHost") == "n1"
    with without(node):
        wait_until(lambda: about(job, "Restarts") == "2")
    gate(config, 99)
    submit.wait(config, job, print)
    assert jobs.learned(config) == jobs.learned(local_run)
    assert events(config)[:4] == ["start", "stopped", "requeued", "start"]
    found = status(config.output)
    assert (found["state"], found["step"], found["restarts"]) == ("finished", 12, 2)
    assert len(found["failures"]) == 1
    assert found["device_hours"] > 3 * jobs.summary(config)["wall_seconds"] / 3600


def test_the_same_error_three_times_stops_the_run_and_ends_the_waiting(make_config):
    config = make_config(TWO_NODES, "slurm.nodes=1", f"rewards={tiny.REWARDS}:raises")
    code, printed = jobs.cli("submit", "--wait", jobs.config_file(config))
    assert code == 1
    assert events(config) == ["start", "failed"] * 3
    assert printed.count("the same error has come 3 times") == 1
    assert re.search(r"error: job \d+ ended as FAILED", printed)
    assert re.search(
        "(?s)^state +failed.*first cause.*ZeroDivisionError", jobs.cli("status", config.output)[1]
    )
    # As when the job has died without a word.
    RunFolder(config.output).failure.unlink()
    assert status(config.output)["state"] == "failed"


def test_a_second_job_is_refused_and_scancel_saves_and_stops_for_good(repeat, local_run, gate):
    config = repeat(TWO_NODES, f"rewards={tiny.REWARDS}:gated")
    gate(config, 3)
    job = rankshift.submit(config)
    with pytest.raises(rankshift.InputError, match=f"job {job} is already queued or running"):
        rankshift.submit(config)
    reaches(config, 3, starts=1)
    ask("scancel", job)
    wait_until(lambda: not ask("squeue", "-h"), timeout=20)
    found = status(config.output)
    assert (found["state"], found["slurm_state"]) == ("stopped", "CANCELLED")
    assert (events(config), found["saved_step"]) == (["start", "stopped"], found["step"])

    # The scripts for people who call sbatch themselves resume it, and start it again too.
    gate(config, 7)
    with ThreadPoolExecutor() as pool:
        printed = pool.submit(sbatch, "several-nodes", config, "--nodes=2", "--ntasks-per-node=1")
        reaches(config, 7, starts=2)
        assert status(config.output)["slurm_state"] == "RUNNING"
        os.kill(attempts.last_start(RunFolder(config.output))["pid"], signal.SIGKILL)
        gate(config, 99)
        # As a file server would, something keeps the dead rank's lock into the restart.
        with Path(config.output, "logs/lock").open("a") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            (log,) = Path(config.output).parent.glob("rankshift-*.out")
            wait_until(lambda: "waiting for this job's last attempt" in log.read_text(), 120)
    assert "starting again on 2 nodes" in printed.result()
    assert events(config)[2:] == ["start", "failed", "start"]
    assert jobs.learned(config) == jobs.learned(local_run)


def sbatch(script, config, *options):
    """Runs one of sbatch/'s scripts, with the request cut down to what the test cluster has."""
    folder, path = Path(config.output).parent, f"{Path(jobs.RANKSHIFT).parent}:{os.environ['PATH']}"
    small = ["--gpus-per-node=1", "--cpus-per-task=1", *options]
    command = [
        "sbatch",
        "--wait",
        *small,
        jobs.ROOT / f"sbatch/{script}.sbatch",
        jobs.config_file(config),
    ]
    code, _ = jobs.finish(jobs.start(*command, cwd=folder, env={"PATH": path}))
    printed = "".join(log.read_text() for log in folder.glob("rankshift-*.out"))
    assert code == 0, printed
    return printed


@pytest.mark.long
def test_the_scripts_for_one_node_and_for_an_array(repeat, local_run):
    single, seeds = repeat(), repeat()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(sbatch, "one-node", single, "--ntasks-per-node=1")
        sbatch("array", seeds, "--ntasks-per-node=1", "--array=0-1")
        first.result()
    cells = [
        rankshift.load_config(Path(seeds.output).parent / f"runs/seed-{n}/config.yaml")
        for n in (0, 1)
    ]
    assert jobs.learned(single) == jobs.learned(cells[0]) == jobs.learned(local_run)
    assert jobs.learned(cells[1]) != jobs.learned(local_run)


def test_a_sweep_reruns_only_its_failed_cell_and_its_runs_can_be_reproduced(
    make_config, tmp_path, monkeypatch
):
    data = Path(shutil.copy(make_config().data.path, tmp_path))
    rewards = f"rewards={tiny.REWARDS}:fails_while_told_to"
    base = make_config("reproducible=true", "slurm.gpus_per_node=0", rewards, f"data.path={data}")
    root, grid = tmp_path / "sweep", {"train.learning_rate": [0.001, 0.01], "seed": [0, 1]}
    file = tmp_path / "sweep.yaml"
    file.write_text(
        json.dumps(
            {"base": jobs.config_file(base), "output": str(root), "grid": grid, "max_parallel": 3}
        )
    )
    failing = root / "seed=1,train.learning_rate=0.01"
    monkeypatch.setenv("RANKSHIFT_TEST_GATE", str(tmp_path / "gate"))
    (tmp_path / "gate").write_text(str(failing))

    with pytest.raises(rankshift.JobError, match="1 of 4 runs did not finish"):
        sweep.run(file, [], wait=True, run_here=None)
    (script,) = root.glob("logs/slurm/*_submission.sh")
    assert "#SBATCH --array=0-3%3" in script.read_text()
    assert "told to fail" in status(failing)["cause"]
    assert f"missing: {failing.name}" in jobs.cli("report", root)[1]
    done = {cell: jobs.snapshot(cell) for cell in root.glob("seed=*") if cell != failing}
    (tmp_path / "gate").unlink()
    sweep.run(file, [], wait=True, run_here=None)
    assert done == {cell: jobs.snapshot(cell) for cell in done}
    assert jobs.cli("report", root)[1].count("2 of 2") == 2

    reproduce(failing, ["ranks.workers=2", "slurm.nodes=2"], True, api.submit_with)
    again = RunFolder(tmp_path / "sweep-reproduced" / failing.name)
    assert again.read_manifest()["hardware"]["workers"] == 2
    # A row that the first step does not use.
    row = next(s["row"] for s in read_samples([RunFolder(failing).archive(1)]))
    lines = data.read_text().splitlines()
    lines[row] = json.dumps(json.loads(lines[row]) | {"prompt": "changed"})
    data.write_text("\n".join(lines))
    with pytest.raises(
        rankshift.JobError, match=r"(?s)step 1 is the first .* prompt_ids.*sha256.data: \w+ -> \w+$"
    ):
        reproduce(failing, ["ranks.workers=1"], False, api.run_with)


def test_a_model_is_exported_and_evaluated_through_slurm(local_run, tmp_path):
    manifest = jobs.read(local_run, "manifest.json")
    run = Path(shutil.copytree(local_run.output, tmp_path / "run"))
    manifest["config"]["slurm"]["gpus_per_node"] = 0
    (run / "manifest.json").write_text(json.dumps(manifest))
    code, printed = jobs.cli("export", run, "--output", tmp_path / "model", "--submit")
    assert code == 0, printed
    exported, final = (folder / "model/model.safetensors" for folder in (tmp_path, run))
    assert exported.read_bytes() == final.read_bytes()
    settings = f"model.name={tmp_path}/model", f"eval.path={local_run.data.path}", TWO_NODES
    code, printed = jobs.cli(
        "evaluate", run / "config.yaml", *settings, "--submit", "--json", "ranks.workers=2"
    )
    assert (code, json.loads(printed.splitlines()[-1])["step"]) == (0, 0), printed


def test_doctor_finds_whether_srun_forms_one_world(tmp_path):
    def doctor(*overrides):
        command = [
            "salloc",
            "--nodes=2",
            jobs.RANKSHIFT,
            "doctor",
            jobs.ROOT / "examples/gsm8k.yaml",
            *overrides,
        ]
        return jobs.finish(jobs.start(*command, cwd=tmp_path))

    code, printed = doctor()
    assert (code, "FAIL" in printed, "srun joins 2 ranks on 2 nodes" in printed) == (
        0,
        False,
        True,
    ), printed
    assert re.search(r"ok +between nodes +gloo sums at [\d.]+ GB/s", printed)
    code, printed = doctor("slurm.env={GLOO_SOCKET_IFNAME: no-such}")
    assert (code, "the ranks could not exchange any" in printed) == (1, True), printed
    code, printed = doctor("slurm.mpi=none")
    assert code == 1
    assert re.search(
        r"FAIL +MPI world +srun started 2 tasks, and MPI sees 1\n +Set slurm.mpi", printed
    )


@pytest.mark.long
def test_a_real_time_limit_requeues_until_a_slice_gains_nothing(repeat, gate):
    config = repeat(TWO_NODES, "slurm.time=1:00", f"rewards={tiny.REWARDS}:gated", "rollout.lag=0")
    gate(config, 2)
    with pytest.raises(rankshift.JobError, match="ended as FAILED"):
        rankshift.submit(config, wait=True)
    assert events(config) == ["start", "stopped", "requeued", "start", "stopped"]
    assert "gained no step in its time" in RunFolder(config.output).job_log.read_text()


@pytest.mark.parametrize("setting", ["slurm.nodes=4", "slurm.gpus_per_node=9", "slurm.partition=x"])
def test_a_request_that_slurm_cannot_meet_is_bad_input(make_config, setting):
    config = make_config(TWO_NODES, setting)
    code, printed = jobs.cli("submit", jobs.config_file(config))
    assert code == 2
    assert re.fullmatch("error: Slurm refuses the request: .*\n", printed)
    assert not Path(config.output).exists()


def test_run_under_the_wrong_plugin_is_refused(make_config):
    config = make_config()
    command = ["srun", "-N2", "-n2", "--mpi=none", jobs.RANKSHIFT, "run", jobs.config_file(config)]
    code, printed = jobs.finish(jobs.start(*command))
    assert (code, printed.count("srun --mpi=pmi2")) == (2, 1)
    assert not Path(config.output).exists()


@pytest.mark.long
def test_the_gsm8k_example_trains_on_two_nodes(tmp_path):
    overrides = [f"output={tmp_path}/run", f"data.path={tiny.gsm8k()}"]
    command = [jobs.RANKSHIFT, "submit", "--wait", "examples/gsm8k.yaml", *overrides]
    subprocess.run(command, cwd=jobs.ROOT, check=True)
    config = rankshift.load_config(tmp_path / "run/config.yaml")
    assert jobs.summary(config)["resizes"] > 0
    assert all(line["grad_norm"] > 0 for line in jobs.metrics(config))
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    ids = AutoTokenizer.from_pretrained(tmp_path / "run/model")("2 + 2 =", return_tensors="pt")
    start = AutoModelForCausalLM.from_pretrained(config.model.name, dtype=model.dtype)
    assert 0 < (model(**ids).logits - start(**ids).logits).abs().max() < 5
