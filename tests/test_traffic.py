"""What each rank moves in an update, counted in a job of 8 ranks on 2 nodes."""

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
SETTINGS = "ranks={policy: scripted, script: [2]}", "steps=2", "checkpoint={every: 1, keep: 9}"


@pytest.fixture(scope="module")
def runs(make_config):
    runs = {
        backend: make_config(*SETTINGS, f"train.backend={backend}", model="wide_tied")
        for backend in ("torch", "deepspeed")
    }
    job = jobs.start_python(8, "-c", ON_TWO_NODES, *map(jobs.config_file, runs.values()))
    status, output = jobs.finish(job, 600)
    assert status == 0, output
    return runs


@pytest.mark.parametrize("backend", ["torch", "deepspeed"])
def test_a_rollout_rank_moves_its_own_gradients_and_its_share_of_its_nodes_weights(runs, backend):
    config = runs[backend]
    reference.check_run(config, *reference.replay(config, jobs.samples(config)), tolerance=1e-4)
    whole = 4 * reference.load_model(config.model.name).num_parameters()
    spans = [s for s in jobs.read(config, "trace.json")["traceEvents"] if s["name"] == "update"]
    sampler = max(span["args"]["moved_bytes"] for span in spans if span["tid"] < 6)
    trainer = max(span["args"]["moved_bytes"] for span in spans if span["tid"] >= 6)
    print(backend, sampler / (whole / 8 + whole / 4), trainer / whole)
    assert sampler <= 1.2 * (whole / 8 + whole / 4)

    scenario, _ = forecast.load(jobs.Path(config.output), ())
    assert scenario.traffic.of_sampler(8) == pytest.approx(sampler, rel=0.15)
    assert scenario.traffic.of_trainer(8, 2) == pytest.approx(trainer, rel=0.1)
    measured_s = sum(span["dur"] for span in spans) / len(spans) / 1e6
    assert scenario.update_s(8, 2) == pytest.approx(measured_s, rel=0.1)
    assert scenario.update_s(512, 128) != scenario.update_s(8, 2)
