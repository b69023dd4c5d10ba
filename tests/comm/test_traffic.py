"""What each rank moves in an update, counted in a job of 8 ranks on 2 nodes."""

from statistics import fmean

import pytest

import jobs
import reference
from rankshift.simulate import forecast

pytestmark = [pytest.mark.engines, pytest.mark.long]
ON_TWO_NODES = """
import os, sys, rankshift
os.environ["SLURMD_NODENAME"] = "ab"[int(os.environ["PMI_RANK"]) // 4]
for config in sys.argv[1:]:
    rankshift.run(config)
"""
SETTINGS = (
    "ranks.policy=scripted",
    "steps=2",
    "checkpoint={every: 1, keep: 9}",
    "rollout.prompts_per_step=12",
)


@pytest.fixture(scope="module")
def runs(make_config):
    runs = {
        (shards, trainers): make_config(
            *SETTINGS, f"train.shards={shards}", f"ranks.script=[{trainers}]", model="wide_tied"
        )
        for shards in (1, 2)
        for trainers in (2, 6)
    }
    job = jobs.start_python(8, "-c", ON_TWO_NODES, *map(jobs.config_file, runs.values()))
    status, output = jobs.finish(job, 600)
    assert status == 0, output
    return runs


def updates(config):
    return [s for s in jobs.read(config, "trace.json")["traceEvents"] if s["name"] == "update"]


@pytest.mark.parametrize("shards", [1, 2])
def test_a_rollout_rank_moves_its_own_gradients_and_its_share_of_its_nodes_weights(runs, shards):
    config = runs[shards, 2]
    reference.check_run(config, *reference.replay(config, jobs.samples(config)), tolerance=1e-4)
    whole = 4 * reference.load_model(config.model.name).num_parameters()
    spans = updates(config)
    sampler = max(span["args"]["moved_bytes"] for span in spans if span["tid"] < 6)
    trainer = max(span["args"]["moved_bytes"] for span in spans if span["tid"] >= 6)
    print(shards, sampler / (whole / 8 + whole / 4), trainer / whole)
    assert sampler <= 1.2 * (whole / 8 + whole / 4)

    scenario, _ = forecast.load(jobs.Path(config.output), ())
    assert scenario.traffic.of_sampler(8) == pytest.approx(sampler, rel=0.15)
    assert scenario.traffic.of_trainer(8, 2) == pytest.approx(trainer, rel=0.1)
    # The costs come from this run, so only another split can test what they predict.
    other = updates(runs[shards, 6])
    most = max(span["args"]["moved_bytes"] for span in other)
    assert scenario.traffic.of_trainer(8, 6) == pytest.approx(most, rel=0.15)
    assert most != pytest.approx(trainer, rel=0.15)
    seconds_a_byte = (
        fmean(
            min(span["args"]["moving_seconds"] for span in spans if span["args"]["step"] == step)
            for step in range(config.steps)
        )
        / trainer
    )
    gain_s = scenario.update_s(8, 2) - scenario.update_s(8, 6)
    assert gain_s == pytest.approx(seconds_a_byte * (trainer - most), rel=0.3)
