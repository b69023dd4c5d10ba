"""The simulator against schedules worked out by hand, and `elastic` inside it."""

import json
import re

import pytest

import jobs
import tiny
from rankshift import InputError, JobError
from rankshift.schedule.elastic import Elastic
from rankshift.schedule.policies import Colocated, Static
from rankshift.schedule.traffic import Traffic
from rankshift.simulate import forecast
from rankshift.simulate.scenario import GroupShape, Scenario, draw_steps
from rankshift.simulate.simulator import Simulation

EXAMPLE = jobs.ROOT / "examples/scenarios/growing_answers.yaml"
COSTS = {
    "prompt_token": 0.01,
    "decode_step": 0.1,
    "decode_row": 0.01,
    "train_prompt_token": 0.03,
    "train_completion_token": 0.0,
    "update": 0.5,
    "switch": 0.0,
    "message": 1e-9,
}
TRAINING = {"prompt_tokens": 400, "completion_tokens": 1}
GENERATING = {"prompt_tokens": 20, "completion_tokens": 120, "spread": 0.2, "informative": 0.5}


def job(phases, steps=16, prompts=32, lag=1, **costs):
    rollout = {"prompts_per_step": prompts, "lag": lag}
    scenario = Scenario(steps=steps, rollout=rollout, costs=COSTS | costs, phases=phases)
    return scenario, draw_steps(scenario.phases, steps, scenario.rollout)


# A group of this phase takes 1 s to read and 3 s to train. Its 10 decode steps take 1.8 s alone,
# and 2.6 s beside a second group.
BY_HAND = {"prompt_tokens": 100, "completion_tokens": 11}


@pytest.mark.parametrize(
    ("policy", "lag", "switch", "score", "wall_s", "resizes"),
    [
        (Static(1), 0, 0, 0, 3 * (4.6 + 6 + 0.5), 0),
        (Static(1), 0, 0, 2, 3 * (4.6 + 2 + 6 + 0.5), 0),
        (Static(1), 1, 0, 0, 4.6 + 3 * (6 + 0.5), 0),
        (Colocated(), 0, 0, 0, 3 * (2.8 + 3 + 0.5), 10),
        (Colocated(), 0, 7, 0, 3 * (2.8 + 3 + 0.5) + 5 * 7, 10),
    ],
)
def test_wall_times_are_those_worked_out_by_hand(policy, lag, switch, score, wall_s, resizes):
    scenario, steps = job([BY_HAND | {"score_seconds": score}], 3, 2, lag, switch=switch)
    outcome = forecast.simulate(scenario, steps, 2, policy)
    assert (outcome.wall_seconds, outcome.resizes) == (pytest.approx(wall_s), resizes)


@pytest.mark.parametrize(
    ("settings", "phase", "generating_s", "limit_s"),
    [
        # Ten steps of eight rows, which hold 101 to 110 tokens each.
        (
            {"costs": {"decode_context_token": 1e-3}},
            {},
            2.8 + 8 * 1.055,
            1.8 + 8 * 1.055 + 80 / 2560,
        ),
        # Two rounds of four rows. No more fit, and 8,440 cached tokens need 18.8 steps.
        ({"cache_tokens": 450}, {}, 1 + 2 * 1.4, 1.8 + 0.1 * 8440 / 450),
        # Six tokens, a call, and five more, for which each sample is read again.
        ({}, {"turns": 2, "tool_seconds": 7}, 1 + 0.9 + 7 + 8 * 1.06 + 0.72, 1.8 + 80 / 2560),
    ],
)
def test_context_a_finite_cache_and_turns_cost_what_is_worked_out_by_hand(
    settings, phase, generating_s, limit_s
):
    values = settings | {"costs": COSTS | settings.get("costs", {}), "phases": [BY_HAND | phase]}
    scenario = Scenario(steps=1, rollout={"prompts_per_step": 1}, **values)
    steps = draw_steps(scenario.phases, 1, scenario.rollout)
    found = forecast.simulate(scenario, steps, 2, Static(1)).wall_seconds
    assert found == pytest.approx(generating_s + 3 + 0.5, rel=0.03)
    assert scenario.limit_s(steps, 2) == pytest.approx((limit_s + 3) / 2 + 0.5)


def test_a_cell_decodes_as_one_and_trains_a_group_on_each_of_its_ranks():
    rollout = {"prompts_per_step": 2, "lag": 0, "engine": "vllm", "tensor_parallel": 2}
    scenario = Scenario(steps=3, rollout=rollout, costs=COSTS, phases=[BY_HAND])
    steps = draw_steps(scenario.phases, 3, scenario.rollout)
    outcome = forecast.simulate(scenario, steps, 4, Static(1))
    assert outcome.wall_seconds == pytest.approx(3 * (4.6 + 3 + 0.5))


@pytest.mark.parametrize(
    ("settings", "lengths", "training_s", "waiting_share"),
    [
        # A pass costs 1 s, and a token 0.01 s. Rounds of 900 and 800 tokens, and of 200 and 100.
        ({}, [100, 900, 200, 800], 10 + 3, 2 / 26),
        # The empty seat of the second round makes a pass too, of three tokens.
        ({}, [900] * 3, 20, 8.97 / 40),
        ({"max_rank_tokens": 500}, [900] * 3, 3 * 5.5, 0),
        # Two samples share a micro-batch, and so a pass.
        ({"micro_batch_tokens": 1000}, [500, 400, 900], 10, 0),
        # On the padded path both are as long as the longer.
        ({"micro_batch_tokens": 1000, "packed": False}, [500, 400, 900], 11, 1 / 22),
        # Ranks that share only an engine wait for each other, but make no pass for it.
        ({"shards": 1, "rollout": {"engine": "vllm", "tensor_parallel": 2}}, [900] * 3, 20, 0.25),
    ],
)
def test_a_cell_waits_for_the_dearest_seat_of_each_round(
    settings, lengths, training_s, waiting_share
):
    costs = dict.fromkeys(COSTS, 0) | {"message": 1e-9}
    costs |= {"train_pass": 1, "train_completion_token": 0.01}
    rollout = {"prompts_per_step": 1, "samples_per_prompt": len(lengths)}
    values = {"steps": 1, "shards": 2, "micro_batch_tokens": 1, "costs": costs} | settings
    scenario = Scenario(**values | {"rollout": rollout | settings.get("rollout", {})})
    outcome = forecast.simulate(scenario, [[GroupShape(0, lengths, True, 0)]], 4, Static(1))
    assert outcome.wall_seconds == pytest.approx(training_s)
    assert outcome.waiting_share == pytest.approx(waiting_share)


def test_an_owner_receives_its_values_from_each_shard_group():
    traffic = Traffic(parameters=80, ranks_per_node=8, weight_bytes=2, gradient_bytes=1, shards=2)
    # Each of 8 ranks owns 10 values. A trainer holds 40, of which 5 are its own.
    assert traffic.of_sampler(8, trainers=6) == 3 * 10
    assert traffic.of_trainer(8, trainers=6) == (40 - 5) + (3 * 10 - 5)


@pytest.mark.long
def test_a_sharded_32b_model_comes_near_the_limit_with_all_waits_counted():
    scenario, steps = forecast.load(EXAMPLE.with_name("reasoning_32b.yaml"), [])
    elastic = forecast.simulate(scenario, steps, 64, Elastic())
    best_static = forecast.simulate(scenario, steps, 64, Static(3))
    assert 1 < elastic.wall_seconds / scenario.limit_s(steps, 64) < 1.2
    assert elastic.wall_seconds < 1.02 * best_static.wall_seconds
    assert 0 < elastic.waiting_share < 0.1


@pytest.mark.long
def test_first_done_comes_near_the_limit_on_a_long_tail():
    def times(*overrides):
        scenario, steps = forecast.load(EXAMPLE.with_name("long_tail.yaml"), overrides)
        outcomes = forecast.compare_policies(scenario, steps, 8)
        limit_s = scenario.limit_s(steps, 8)
        return [outcome.wall_seconds / limit_s for outcome in outcomes.values()]

    (elastic, *others), fixed = times(), times("rollout.order=fixed")
    assert 1 < elastic < min(1.15, *others)
    assert min(fixed) > 1.05 * elastic


@pytest.mark.parametrize("switch", [0.01, 10])
@pytest.mark.parametrize(
    "phases", [[TRAINING, GENERATING], [GENERATING, TRAINING], [TRAINING, GENERATING] * 2]
)
def test_elastic_follows_a_load_however_it_shifts(phases, switch):
    outcomes = forecast.compare_policies(*job(phases, steps=24, switch=switch, jitter=0.15), 8)
    elastic = outcomes.pop("elastic")
    assert elastic.wall_seconds < min(other.wall_seconds for other in outcomes.values())


def test_elastic_moves_freely_when_that_is_cheap_and_holds_still_when_it_is_dear():
    def moves(switch, steps):
        scenario = job([TRAINING], steps, switch=switch, jitter=0.15)
        return forecast.simulate(*scenario, 8, Elastic()).resizes

    assert moves(0.005, 40) - moves(0.005, 20) > 100
    assert moves(10, 40) - moves(10, 20) <= 2


def test_elastic_is_asked_about_few_ranks_however_many_there_are():
    class Counted(Elastic):
        questions = 0

        def recruit(self, role, state):
            self.questions += 1
            return super().recruit(role, state)

    scenario, steps = job([GENERATING], steps=3, prompts=1024, switch=3, jitter=0.15)
    Simulation(scenario, steps, 256, policy := Counted()).run()
    # Each rank is recruited at least once for each step.
    assert 3 * 256 <= policy.questions < 10 * 3 * 1024


def test_the_search_finds_a_static_split_as_good_as_trying_all():
    scenario, steps = job([TRAINING, GENERATING], steps=4, prompts=80, jitter=0.15)
    (found,) = forecast.static_splits(scenario, steps, 20).values()
    every = [forecast.simulate(scenario, steps, 20, Static(n)).wall_seconds for n in range(1, 20)]
    assert found.wall_seconds < 1.02 * min(every)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Raises", "(?s)the policy .*ideas.py:Raises failed.*ideas.py.*ZeroDivisionError"),
        ("NeverTrains", r"ideas.py:NeverTrains starves the job.* none for training"),
        ("AlwaysLater", r"ideas.py:AlwaysLater starves the job"),
        ("TakesTheBusy", r"ideas.py:TakesTheBusy: recruit must return"),
    ],
)
def test_a_policy_that_raises_or_starves_the_job_is_named_by_its_file(name, message, shards):
    settings = [f"ranks.policy={tiny.TOOLS.parent}/ideas.py:{name}", f"shards={shards}"]
    with pytest.raises(JobError, match=message):
        forecast.compare_policies(*forecast.load(EXAMPLE, ["steps=2", *settings]), 2 * shards)


def test_what_went_with_teams_is_refused_with_the_step_to_take(tmp_path):
    settings = [f"ranks.policy={tiny.TOOLS.parent}/ideas.py:SizesTeams"]
    with pytest.raises(InputError, match=r"SizesTeams defines team_size.*Delete that method"):
        forecast.compare_policies(*forecast.load(EXAMPLE, settings), 2)
    path = tmp_path / "scenario.yaml"
    path.write_text(EXAMPLE.read_text() + "lockstep: true\n")
    with pytest.raises(InputError, match="Replace it with `shards: N`"):
        forecast.load(path, [])
    path.write_text(EXAMPLE.read_text() + "lockstep: false\n")
    assert forecast.load(path, [])[0] == forecast.load(EXAMPLE, [])[0]


def test_spare_ranks_generate_and_too_few_for_a_cell_are_refused():
    scenario, steps = forecast.load(EXAMPLE, ["steps=2", "shards=4"])
    outcomes = forecast.compare_policies(scenario, steps, 6)
    assert list(outcomes) == ["elastic", "colocated", "static, trainers=4"]
    with pytest.raises(InputError, match="a cell has 4 ranks, and 3 workers do not fill one"):
        forecast.compare_policies(scenario, steps, 3)


def test_the_command_answers_for_each_worker_count():
    status, output = jobs.cli(
        "simulate", EXAMPLE, "steps=4", "--workers=1", "--workers=3", "--json"
    )
    rows = [json.loads(line) for line in output.splitlines()]
    assert status == 0
    assert [(row["workers"], row["policy"]) for row in rows] == [
        *((1, "elastic"), (1, "colocated"), (3, "elastic"), (3, "colocated")),
        *((3, "static, trainers=1"), (3, "static, trainers=2")),
    ]
    assert rows[2]["limit_seconds"] < rows[2]["wall_seconds"] < rows[0]["wall_seconds"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("costs.swich=1", "Did you mean costs.switch?"),
        ("costs.switch=-1", "costs.switch is -1"),
        ("phases=[]", "describes no load"),
        ("phases=[{prompt_tokens: 1}]", "phases.0.completion_tokens is required"),
    ],
)
def test_a_mistake_in_a_scenario_is_named(override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        forecast.load(EXAMPLE, [override])
