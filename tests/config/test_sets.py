"""What a training or held-out set takes from the config, and what it has of its own."""

import json
import re

import pytest

import jobs
import rankshift
import tiny
from rankshift.config import DataConfig, yaml_file
from rankshift.config.inputs import TrainingSet
from rankshift.config.private import public_values, with_variables
from rankshift.errors import InputError
from rankshift.preflight import live_processes
from rankshift.preflight.inputs import check_inputs
from rankshift.preflight.settings import check_settings

MIXTURE = """
output: /run
steps: 9
model: {name: a/b}
rewards: [math]
tools: {environment: "games:Game", environment_args: {level: 1}, max_turns: 3}
data:
  chat: true
  sets:
    game: {tools: {max_turns: 5}, rewards: []}
    code: {path: /code.csv, weight: {0: 0, 8: 3}, rewards: unit_tests, tools: {functions: python}}
    plain: {path: /plain.csv, chat: false, tools: {functions: []}}
    agent: {path: /agent.csv, agent: {function: "own:agent", args: {key: s3cr3t}}}
eval:
  sets:
    code: {path: /test.csv, rewards: [{function: "own:judge", args: {key: {from_env: KEY}}}]}
"""


@pytest.fixture
def load(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(MIXTURE)
    return lambda *overrides: rankshift.load_config(path, overrides)


def test_a_set_may_have_every_key_of_data():
    assert DataConfig.model_fields.keys() - TrainingSet.model_fields.keys() == {"sets"}


def test_a_set_takes_what_it_leaves_out_but_no_second_kind_of_episode(load):
    config = load()
    check_settings(config, None)
    found = {
        key: (
            *(view.data.chat, list(view.named_rewards), view.tools.max_turns),
            *(view.tools.functions, view.tools.environment_args, view.agent.function),
        )
        for key, view in config.views.items()
    }
    assert found == {
        "data.sets.game": (True, [], 5, [], {"level": 1}, None),
        "data.sets.code": (True, ["unit_tests"], 3, ["python"], {}, None),
        "data.sets.plain": (False, ["math"], 3, [], {}, None),
        "data.sets.agent": (True, ["math"], 3, [], {}, "own:agent"),
        "eval.sets.code": (True, ["judge"], 3, [], {"level": 1}, None),
    }
    assert config.uses_sandbox
    assert not load("data.sets.code.rewards=math", "data.sets.code.tools=null").uses_sandbox


def test_a_mixture_is_the_same_after_yaml_and_json(load, tmp_path):
    config = load()
    (tmp_path / "again.yaml").write_text(yaml_file.dump(config.model_dump()))
    for source in (tmp_path / "again.yaml", json.loads(config.model_dump_json())):
        again = rankshift.load_config(source)
        assert again.set_weights == {"game": 1, "code": {0: 0, 8: 3}, "plain": 1, "agent": 1}
        assert again.training_sets["game"].tools == config.training_sets["game"].tools
        check_settings(again, config)


def test_a_sets_free_values_are_private(load, monkeypatch):
    monkeypatch.setenv("KEY", "from outside")
    assert "s3cr3t" not in str(public_values(load()))
    (judge,) = with_variables(load()).eval_sets["code"].rewards
    assert judge.args == {"key": "from outside"}


def test_an_override_of_the_data_replaces_its_other_form(load):
    single = load("data.path=/a.csv")
    assert list(single.training_sets) == [""]
    assert list(rankshift.load_config(single, ["data.sets.a.path=/b.csv"]).training_sets) == ["a"]


def test_an_evaluation_sets_the_mixture_aside_with_what_only_its_sets_use(load):
    config = rankshift.load_config(
        load("tools.environment=null", "data.sets.game={path: /a.csv, tools: null}"),
        ["eval.only=true"],
    )
    check_settings(config, None)
    assert list(config.views) == ["eval.sets.code"]


def test_only_the_sets_with_live_processes_count_towards_their_limit(load):
    config = load("rollout={prompts_per_step: 30, samples_per_prompt: 2, lag: 0}")
    assert live_processes.count(config, [range(7)]) == 40


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data={path: /a.csv, sets: {a: {path: /a.csv}}}", "takes the place of data.path"),
        ("data.sets.code.path=null", "data.sets.code.path is required"),
        ("eval.sets.code.path=null", "eval.sets.code.path is required"),
        ("data.sets.code.wieght=2", "unknown key data.sets.code.wieght. A set has path, "),
        ("data.sets.code.tools.function=a", "unknown key data.sets.code.tools.function. The sec"),
        ("data.sets.code.rewards={function: a, wieght: 1}", "rewards.0.wieght. A reward has"),
        ("data.sets.plain.weight=-1", "data.sets.plain.weight is -1"),
        ("data.sets.plain.weight={start: 1}", "data.sets.plain.weight is "),
        ("data.sets.plain.weight={}", "data.sets.plain.weight is "),
        ("data.sets.plain.tools.max_turns=2", "data.sets.plain.tools.max_turns has no effect"),
        ("data.sets.plain.split=dev", "data.sets.plain.split has no effect"),
        ("data.sets.game.prompt_column=q", "data.sets.game.prompt_column has no effect"),
        ("data.sets.agent.tools.functions=python", "agent.function has no effect"),
        ("eval.pass_reward=math", "code.pass_reward is math, and the rewards are judge, Game"),
    ],
)
def test_a_mistake_in_a_set_is_named(load, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        check_settings(load(override), None)


def test_some_set_must_have_weight_at_every_step(make_config):
    with pytest.raises(InputError, match="at step 5 every weight is 0"):
        make_config("data.sets={a: {path: /a.csv, weight: {0: 1, 5: 0, 9: 1}}}")


def test_a_resume_may_change_a_held_out_set_and_no_training_set(load):
    check_settings(load("eval.sets.code.rewards=math"), load())
    with pytest.raises(InputError, match=r"data\.sets.*A resume cannot change that"):
        check_settings(load("data.sets.plain.weight=2"), load())


def test_a_held_out_sets_own_code_is_kept_and_does_not_bind_a_resume(make_config):
    plain = make_config()
    own = f"{jobs.ROOT}/examples/rewards.py"
    held_out = {"path": plain.data.path, "rewards": f"{own}:calls_a_tool"}
    inputs = check_inputs(make_config(f"eval.sets.a={json.dumps(held_out)}"))
    assert own in inputs.code
    assert list(inputs.hashes["rewards"]) == [f"{tiny.REWARDS}:checksum"]
    assert len(inputs.hashes["code"]) == 1


def test_a_refusal_names_the_set(make_config):
    path = make_config().data.path
    sets = {"good": {"path": path}, "bad": {"path": path, "prompt_column": "question"}}
    with pytest.raises(InputError, match=r'^data\.sets\.bad: .*line 1: no column "question"'):
        check_inputs(make_config(f"data.sets={json.dumps(sets)}"))
