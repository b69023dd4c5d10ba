"""A failure on any rank ends the whole job within seconds, and says why once."""

import time
from pathlib import Path

import pytest

import jobs
import leftovers
import rankshift
import tiny

LOADING = "rankshift.models.module:Model.__init__"
SWITCHING = "rankshift.train.trainer:Trainer.sleep"
SAVING = "rankshift.storage.checkpoints.write_shard"


def ends_badly(config, fault):
    status, output = jobs.finish(jobs.start_ranks(2, [config], fault), timeout=120)
    # MPICH's launcher gives 0 if it has had to end the other rank by a signal, too.
    assert status != 0 or fault.endswith("=kill")
    assert not Path(config.output, "summary.json").exists()
    time.sleep(0.3)
    assert not jobs.processes_of(config)
    return output


@pytest.fixture
def config(make_config, monkeypatch):
    config = make_config("ranks.policy=colocated", "checkpoint.every=1")
    # Reward helpers inherit this, which is how a left-over one would be found.
    monkeypatch.setenv("RANKSHIFT_TEST_RUN", config.output)
    return config


@pytest.mark.parametrize(
    ("place", "action"),
    [
        pytest.param(LOADING, "raise", marks=pytest.mark.long),
        (SWITCHING, "exit"),
        pytest.param(SAVING, "raise", marks=pytest.mark.long),
        pytest.param(LOADING, "exit", marks=pytest.mark.long),
        pytest.param(SWITCHING, "raise", marks=pytest.mark.long),
        pytest.param(SAVING, "exit", marks=pytest.mark.long),
    ],
)
def test_one_rank_raises_or_exits(config, place, action):
    output = ends_badly(config, f"{place}={action}")
    cause = Path(config.output, "logs/failure.txt")
    assert time.time() - cause.stat().st_mtime < 30
    assert cause.read_text() in output
    assert output.count("Traceback") == output.count("rank 1 failed") == 1
    assert {"raise": "RuntimeError: a planted fault", "exit": "SystemExit: 0"}[action] in output
    assert place != SAVING or not list(Path(config.output).glob("checkpoints/step-*"))


@pytest.mark.slurm
def test_one_rank_is_killed_and_no_shared_memory_stays(config):
    with leftovers.none_in_shared_memory():
        assert "rank 0 failed" not in ends_badly(config, f"{SWITCHING}=kill")


@pytest.mark.slurm
def test_a_stall_ends_the_job(config):
    impatient = rankshift.load_config(config, ["ranks.stall_seconds=4"])
    output = ends_badly(impatient, f"{SWITCHING}=hang")
    assert output.count("the job stalled") == output.count("rank 1 is stuck") == 1
    assert "time.sleep(600)" in output


def test_a_reward_that_raises_on_every_rank_is_reported_once(config, capsys):
    broken = rankshift.load_config(config, [f"rewards={tiny.REWARDS}:raises", "ranks.workers=2"])
    with pytest.raises(rankshift.JobError, match=r"logs/failure\.txt"):
        rankshift.run(broken)
    assert capsys.readouterr().out.count("ZeroDivisionError") == 1


@pytest.mark.long
def test_a_policy_that_starves_a_real_job_ends_it_and_is_named_by_its_file(config):
    policy = f"ranks.policy={tiny.TOOLS.parent}/ideas.py:NeverTrains"
    output = ends_badly(rankshift.load_config(config, [policy]), "none")
    assert (output.count("ideas.py:NeverTrains starves the job"), "Traceback" in output) == (
        1,
        False,
    )


SLOW_START = """
import sys, time, rankshift
from rankshift.worker import job

def slow(make):
    return lambda *arguments: time.sleep(4) or make(*arguments)

job.Model, job.WeightStore = slow(job.Model), slow(job.WeightStore)
job.Home = slow(job.Home)
rankshift.run(sys.argv[1])
"""


@pytest.mark.long
def test_a_start_that_is_slow_in_each_part_is_no_stall(make_config):
    config = make_config("ranks.stall_seconds=9", "steps=1")
    status, output = jobs.finish(jobs.start_python(1, "-c", SLOW_START, jobs.config_file(config)))
    assert status == 0, output
