"""Real vLLM on four ranks, in cells that hold one engine or several, and change their role."""

import pytest

import jobs
import rankshift
import reference
from tiny import STEADY_ADAM

pytestmark = pytest.mark.engines
CELLS = "rollout={engine: vllm, tensor_parallel: 2}", "checkpoint={every: 1, keep: 9}", "steps=3"
RESIZING, ZERO = "ranks={policy: scripted, script: [2, 4]}", "train.backend=deepspeed"
FIRST_DONE = "rollout={order: first_done, max_new_tokens: 30}"
CASES = {
    "torch": ("wide_tied", RESIZING, "rollout.lag=0"),
    "ZeRO-3, first done": ("wide_untied", RESIZING, ZERO, FIRST_DONE, "train.shards=2"),
    "two engines in a cell, experts, elastic": ("Qwen3-MoE", "train.shards=4"),
    "engines of one rank, split, teacher": (
        "wide_tied",
        RESIZING,
        "rollout={tensor_parallel: 1, max_new_tokens: 30, ignore_eos: true}",
        "data.max_prompt_tokens=50",
        "train={shards: 2, max_rank_tokens: 40, teacher: TEACHER}",
    ),
}


@pytest.fixture(scope="module")
def runs(make_config, tiny_model):
    def make(model, *overrides):
        filled = (each.replace("TEACHER", str(tiny_model())) for each in overrides)
        return make_config(*CELLS, STEADY_ADAM, *filled, model=model)

    runs = {name: make(*case) for name, case in CASES.items()}
    rope = make_config(*CELLS, "steps=1", model="Phi-3 with LongRoPE")
    jobs.run_together(4, [*runs.values(), rope], timeout=600)
    return runs | {"LongRoPE": rope}


@pytest.mark.parametrize("name", CASES)
def test_samples_and_gradients_are_those_of_one_process(runs, name):
    config = runs[name]
    steps, versions = reference.replay(config, jobs.samples(config))
    reference.check_run(config, steps, versions, tolerance=1e-4, sampler_tolerance=1e-3)
    if "elastic" not in name:
        jobs.check_script(config, [2, 4, 2])
        spans = jobs.read(config, "trace.json")["traceEvents"]
        assert {span["tid"] for span in spans if span["name"] == "switch"} >= {0, 1}
        assert {span["tid"] for span in spans if span["args"].get("passes")} >= {0, 2, 3}


@pytest.mark.parametrize("name", [*CASES, "LongRoPE"])
def test_sampler_and_trainer_agree(runs, name):
    assert jobs.metrics(runs[name])[0]["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("ranks.workers=3", "does not divide 3 workers"),
        ("ranks={workers: 4, policy: static, trainers: 1}", "does not divide 1 trainers"),
        ("rollout.engine=torch", "needs rollout.engine=vllm"),
    ],
)
def test_cells_that_cannot_be_formed_are_refused(make_config, setting, message):
    with pytest.raises(rankshift.InputError, match=message):
        rankshift.run(make_config(*CELLS, setting, model="wide_tied"))
