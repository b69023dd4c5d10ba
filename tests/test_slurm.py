"""`rankshift submit` on a real Slurm of two nodes, which has no `sacct`."""

import re
import subprocess
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import jobs
import rankshift
import slurm_cluster
import tiny
from slurm_cluster import ask, wait_until

pytestmark = pytest.mark.slurm
TWO_NODES = "slurm={nodes: 2, gpus_per_node: 0, time: '00:10:00'}"


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with slurm_cluster.running():
        yield


@pytest.fixture(scope="module")
def local_run(make_config):
    config = make_config("reproducible=true", "ranks.workers=1")
    rankshift.run(config)
    return config


def test_a_job_on_two_nodes_learns_the_bits_of_a_local_one(make_config, local_run, tmp_path):
    output = tmp_path / "it's a $run"
    config = make_config("reproducible=true", TWO_NODES, "ranks.workers=3", f"output={output}")
    enclosing_job = {"SLURM_CPU_BIND": "mask_cpu:0x0", "PMIX_RANK": "5"}
    status, printed = jobs.cli("submit", "--wait", jobs.config_file(config), env=enclosing_job)
    assert status == 0, printed
    assert "step 4/4" in printed
    assert printed.endswith(f"results are in {output}\n")
    hardware = jobs.read(config, "manifest.json")["hardware"]
    assert (hardware["nodes"], hardware["workers"]) == (2, 3)
    assert jobs.learned(config) == jobs.learned(local_run)
    assert rankshift.submit(config) is None


def test_each_gpu_of_the_request_gets_a_rank(make_config, local_run):
    script = "ranks={policy: scripted, script: [1, 3]}"
    config = make_config("reproducible=true", "slurm={nodes: 2, gpus_per_node: 2}", script)
    rankshift.submit(config, wait=True)
    assert jobs.read(config, "manifest.json")["hardware"]["workers"] == 4
    assert jobs.learned(config) == jobs.learned(local_run)


def test_waiting_ends_when_the_job_fails(make_config):
    config = make_config(TWO_NODES, f"rewards={tiny.REWARDS}:raises")
    status, printed = jobs.cli("submit", "--wait", jobs.config_file(config))
    assert status == 1
    assert printed.count("ZeroDivisionError") == 1
    assert re.search(r"error: job \d+ ended as FAILED", printed)


def test_a_second_job_is_refused_and_a_cancelled_one_resumes(make_config):
    config = make_config(TWO_NODES, "steps=100000", "checkpoint.every=2")
    job = rankshift.submit(config)
    with pytest.raises(rankshift.InputError, match=f"job {job} is already queued or running"):
        rankshift.submit(config)
    wait_until(lambda: list(Path(config.output).glob("checkpoints/step-*")))
    ask("scancel", job)
    wait_until(lambda: not ask("squeue", "-h"), timeout=20)
    steps = len(jobs.metrics(config)) + 2
    rankshift.submit(rankshift.load_config(config, [f"steps={steps}", "slurm.nodes=1"]), wait=True)
    assert [line["step"] for line in jobs.metrics(config)] == list(range(steps))
    assert "resuming after" in Path(config.output, "logs/run.log").read_text()


@pytest.mark.parametrize("setting", ["slurm.nodes=3", "slurm.gpus_per_node=9", "slurm.partition=x"])
def test_a_request_that_slurm_cannot_meet_is_bad_input(make_config, setting):
    config = make_config(TWO_NODES, setting)
    status, printed = jobs.cli("submit", jobs.config_file(config))
    assert status == 2
    assert re.fullmatch("error: Slurm refuses the request: .*\n", printed)
    assert not Path(config.output).exists()


def test_run_joins_the_tasks_of_srun_and_refuses_the_wrong_plugin(make_config, local_run):
    config = make_config("reproducible=true")

    def srun(plugin):
        command = [jobs.RANKSHIFT, "run", jobs.config_file(config)]
        return jobs.finish(jobs.start("srun", "-N2", "-n2", f"--mpi={plugin}", *command))

    status, printed = srun("none")
    assert (status, printed.count("srun --mpi=pmi2")) == (2, 1)
    assert not Path(config.output).exists()
    status, printed = srun("pmi2")
    assert status == 0, printed
    assert jobs.learned(config) == jobs.learned(local_run)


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
