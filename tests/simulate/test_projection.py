"""A made-up load has the lengths that were asked for, and a likeness takes as long as its job."""

from itertools import chain
from statistics import mean, stdev

import numpy as np
import pytest

import jobs
from rankshift.schedule.elastic import Elastic
from rankshift.schedule.policies import Colocated
from rankshift.simulate import forecast
from rankshift.simulate.load import Load
from rankshift.simulate.projection import project

SCENARIO = jobs.ROOT / "examples/scenarios/reasoning.yaml"


@pytest.mark.parametrize(("answer", "spread"), [(3251, 0.8), (400, 0.8), (4096, 0.5), (700, 0)])
def test_answers_have_their_mean_even_where_many_are_cut(answer, spread):
    (groups,) = Load(100, answer, spread, limit=4096).steps(1, 256, 8, tail_of=2048)
    lengths = list(chain.from_iterable(group.lengths for group in groups))
    assert mean(lengths) == pytest.approx(answer, rel=1e-3)
    assert max(lengths) <= 4096
    if answer < 1000:
        assert stdev(np.log(lengths)) == pytest.approx(spread, abs=0.05)


@pytest.mark.parametrize(
    ("policy", "overrides"),
    [
        (Colocated(), ["steps=4", "workers=64", "rollout.prompts_per_step=512"]),
        (Colocated(), ["steps=4", "workers=4", "rollout.prompts_per_step=512"]),
        (Elastic(), ["steps=60"]),
        pytest.param(Elastic(), ["steps=60", "workers=8"], marks=pytest.mark.long),
        pytest.param(Elastic(), ["steps=60", "workers=512", "shards=8"], marks=pytest.mark.long),
    ],
)
def test_a_projection_is_near_the_simulation_of_the_whole_run(policy, overrides):
    on_policy = ["rollout={order: fixed, lag: 0}"] if isinstance(policy, Colocated) else []
    scenario, _ = forecast.load(SCENARIO, overrides + on_policy)
    load = Load(200, 3000, 0.8, limit=32768)
    prompts = scenario.rollout.prompts_per_step
    steps = load.steps(scenario.steps, prompts, 8, tail_of=8 * prompts)
    whole = forecast.simulate(scenario, steps, scenario.workers, policy)
    assert project(scenario, load, policy).seconds == pytest.approx(whole.wall_seconds, rel=0.12)


def test_supervised_rows_are_trained_by_all_ranks_and_never_generated():
    settings = ["supervised=true", "steps=3", "workers=4", "micro_batch_tokens=1"]
    settings += ["rollout={order: fixed, lag: 0}"]
    settings += ["phases=[{prompt_tokens: 200, completion_tokens: 800}]"]
    outcomes = forecast.compare_policies(*forecast.load(SCENARIO, settings), 4)
    # Each rank has 32 rows of 1,000 tokens, which take 0.25 s each. An update takes 2 s.
    assert outcomes["supervised"].wall_seconds == pytest.approx(3 * (8 + 2), rel=0.01)
