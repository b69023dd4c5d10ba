"""Each setting is obeyed or refused, in every mode. No rank starts here."""

import re
from itertools import permutations
from typing import get_args

import pytest

import rankshift
from rankshift import InputError, load_config
from rankshift.config import dotted_keys
from rankshift.config.loading import dump_config, load_changed, set_key
from rankshift.config.settings import field_of, need_of, rule_of
from rankshift.preflight.resume import Resume
from rankshift.storage import files
from rankshift.storage.run_folder import RunFolder

BASE = {"model": {"name": "a/b"}, "data": {"path": "/rows.jsonl"}, "rewards": ["gsm8k"]}
HELD_OUT = {"eval.path": "/held-out.jsonl"}
ENVIRONMENT = {"tools.environment": "games:Game"}
# What each key needs beside it, to have an effect.
WITH = {
    "data.subset data.split": {"data.path": "owner/dataset"},
    "eval.split": {"eval.path": "owner/dataset"},
    "eval.every eval.max_prompts eval.samples_per_prompt eval.temperature eval.top_p eval.top_k "
    "eval.max_new_tokens eval.pass_reward eval.pass_threshold": HELD_OUT,
    "tools.environment_args tools.max_observation_chars tools.max_turn_tokens tools.max_turns "
    "tools.timeout_seconds tools.processes": ENVIRONMENT,
    "agent.args agent.max_calls agent.timeout_seconds": {"agent.function": "agents:solve"},
    "rollout.engine_args rollout.tensor_parallel": {"rollout.engine": "vllm"},
    "rollout.max_redraws rollout.flat_reward": {"rollout.drop_flat_groups": True},
    "rollout.max_age": {"rollout.order": "first_done"},
    "rollout.prompts_per_unit offload.host_sum_fraction": {"reproducible": True},
    "train.teacher_coef": {"train.teacher": "a/teacher"},
    "train.kl_times_ratio": {"train.kl_coef": 0.1},
    "train.min_rate_ratio train.decay_until": {"train.decay": "linear"},
    "lora.alpha lora.targets lora.export": {"lora.rank": 4},
    "tracking.wandb_project tracking.wandb_mode": {"tracking.report_to": ["wandb"]},
    "ranks.trainers": {"ranks.policy": "static"},
    "ranks.script": {"ranks.policy": "scripted"},
    "slurm.min_nodes": {"slurm.nodes": 4},
}
BESIDE = {key: others for keys, others in WITH.items() for key in keys.split()}
OTHER_VALUES = {
    "rewards": ["math"],
    "eval.sets": {"a": {"path": "/a.jsonl"}},
    "eval.pass_reward": "gsm8k",
    "rollout.flat_reward": "gsm8k",
    "train.betas": [0.9, 0.95],
    "offload.subgroup_size": 2048,
    "tracking.report_to": ["tensorboard"],
    "ranks.script": [1],
    "slurm.site": "lumi",
}
ANY_VALUES = (True, False, 2, 3, 0.5, "own:thing", ["--own=thing"], {"OWN": "thing"})
# These choose the mode, or the folder.
MODES = {"output", "eval.only", "rollout.replay_from", "checkpoint.start_from"}
# tests/chat/test_mask.py has what only supervised training takes, and test_sets.py has mixtures.
KEYS = [key for key in dotted_keys() if key not in {*MODES, "data.completion_column", "data.sets"}]

NOT_IN_AN_EVALUATION = (
    r"steps|epochs|data\.(split|shuffle)|lora\..*|offload\..*|checkpoint\..*|tracking\.warn"
    r"|train\.(?!micro_batch_tokens).*|ranks\.(policy|trainers|script)|eval\.every"
    r"|rollout\.(samples_per_prompt|drop_flat_groups|max_redraws|flat_reward|lag|order|max_age)"
)
NOT_IN_A_REPLAY = (
    r"epochs|seed|rewards|model\.(chat_template|image_).*|"
    r"(data|scoring|tools|agent|sandbox|rollout|eval)\..*"
    r"|train\.(teacher|replay_routing)"
)
MAY_CHANGE_AT_A_RESUME = (
    r"steps|epochs|model\.revision|data\.encoding"
    r"|(ranks|slurm|checkpoint|scoring|eval|tracking|offload)\..*"
    r"|tools\.(timeout_seconds|processes)|agent\.timeout_seconds|lora\.export|sandbox\.(?!image).*"
    r"|train\.(backend|shards|micro_batch_tokens|activation_checkpointing|max_rank_tokens)"
    r"|rollout\.(engine_args|tensor_parallel|max_age|max_sequences)"
)


def config_of(output, settings):
    """As one file, which names all of them itself."""
    values = BASE | {"output": output}
    if not settings.keys() & {"epochs", "eval.only"}:
        values["steps"] = 1
    for key, value in settings.items():
        set_key(values, key, value)
    return load_config(values)


def other_value(key):
    usual = config_of("/run", BESIDE.get(key, {})).get(key)
    choices = [word for word in get_args(field_of(key).annotation) if isinstance(word, str)]
    for value in [OTHER_VALUES[key]] if key in OTHER_VALUES else [*choices, *ANY_VALUES]:
        try:
            if config_of("/run", BESIDE.get(key, {}) | {key: value}).get(key) != usual:
                return value
        except InputError:
            continue
    pytest.fail(f"give {key} an entry in OTHER_VALUES")


def store(config):
    """A folder as a job leaves it after one step."""
    folder = RunFolder(config.output)
    folder.checkpoint(1).mkdir(parents=True)
    hardware = {"nodes": 1, "workers": 1, "device": "cpu"}
    facts = {"versions": {"rankshift": ""}, "threads": 1, "hardware": hardware}
    folder.write_manifest(facts | {"sha256": {"model": {}, "data": ""}}, config)
    files.write_lines(folder.metrics, [{"step": 0}])
    return str(folder.root)


def refusal(config):
    try:
        Resume(config).check_settings()
    except InputError as error:
        return str(error)
    return None


@pytest.mark.parametrize("key", dotted_keys())
def test_a_key_says_where_it_counts(key):
    assert rule_of(key).scope


def test_a_key_that_does_not_say_so_stops_every_run(monkeypatch):
    monkeypatch.setattr(field_of("train.eps"), "metadata", [])
    with pytest.raises(TypeError, match=r"train\.eps does not say where it counts"):
        config_of("/run", {})


@pytest.mark.parametrize("key", KEYS)
def test_a_key_is_obeyed_or_refused_by_name_in_each_mode(key, tmp_path):
    new, beside = tmp_path / "new", BESIDE.get(key, {})
    changed = beside | {key: other_value(key)}
    stored = store(config_of(tmp_path / "stored", beside))

    def check(config, is_refused, names=changed):
        message = refusal(config)
        assert bool(message) == bool(is_refused), message
        assert not message or any(name.rpartition(".")[2] in message for name in names), message

    check(config_of(new, changed), False)
    check(config_of(new, changed | {"checkpoint.start_from": stored}), False)
    evaluation = config_of(new, HELD_OUT | changed | {"eval.only": True})
    check(evaluation, re.fullmatch(NOT_IN_AN_EVALUATION, key))
    replay = config_of(new, changed | {"rollout.replay_from": stored})
    check(replay, re.fullmatch(NOT_IN_A_REPLAY, key))
    check(config_of(stored, changed), not re.fullmatch(MAY_CHANGE_AT_A_RESUME, key), [key])
    if beside and need_of(field_of(key)):
        check(config_of(new, {key: changed[key]}), True, [key])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rollout.engine_args": {"a": 1}}, "rollout.engine_args has no effect without rollout.e"),
        ({"ranks.trainers": 1}, "ranks.trainers has no effect without ranks.policy=static"),
        ({"slurm.nodes": 2, "slurm.min_nodes": 3}, "slurm.min_nodes has no effect without at le"),
        ({"rewards": [{"model": "a/c", "messages": True}]}, "rewards.0.messages has no effect"),
        ({"rewards": [{"model": "a/c", "args": {"a": 1}}]}, "rewards.0.args has no effect"),
        (
            {"rewards": [], "train.teacher": "a/c", "rollout.drop_flat_groups": True},
            "rollout.drop_flat_groups has no effect without a reward",
        ),
        ({"train.warmup_steps": 2, "train.warmup_ratio": 0.1}, "train.warmup_ratio has no effect"),
        ({"train.loss": "cispo", "train.dual_clip": 3}, "train.dual_clip has no effect"),
        ({"model.name": "/models/a", "model.revision": "v2"}, "model.revision has no effect"),
        ({"eval.sets.a": {"path": "/a.csv", "split": "dev"}}, "eval.sets.a.split has no effect"),
        ({"slurm.env": {"KEY": "(hidden)"}}, "slurm.env has a value that only the run's owner"),
    ],
)
def test_run_and_submit_refuse_a_setting_without_effect(settings, message, tmp_path):
    for command in (rankshift.run, rankshift.submit):
        with pytest.raises(InputError, match=re.escape(message)):
            command(config_of(tmp_path / "run", settings))
    assert not list(tmp_path.iterdir())


def test_a_batch_script_of_ones_own_asks_for_the_nodes_itself(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "8")
    assert refusal(config_of("/run", {"slurm.min_nodes": 6})) is None


def test_a_run_that_began_with_an_idle_setting_resumes_with_it_or_without(tmp_path):
    idle = {"lora.alpha": 8, "ranks.trainers": 1}
    stored = store(config_of(tmp_path, idle))
    assert refusal(config_of(stored, idle)) is None
    assert refusal(config_of(stored, {})) is None
    assert "ranks.trainers has no effect" in refusal(config_of(stored, {"ranks.trainers": 2}))


def test_a_resume_may_name_the_datas_encoding_and_not_change_it(tmp_path):
    stored = store(config_of(tmp_path, {"data.encoding": "cp1252"}))
    assert "with data.encoding=cp1252" in refusal(config_of(stored, {"data.encoding": "cp850"}))


def test_a_replay_may_repeat_its_sources_settings_and_leave_out_its_teacher(tmp_path):
    sampled = {"rollout.engine": "vllm", "rollout.order": "first_done", "train.teacher": "a/c"}
    warm = {"rollout.temperature": 0.7}
    source = {"rollout.replay_from": store(config_of(tmp_path / "source", sampled | warm))}
    assert refusal(config_of(tmp_path / "new", sampled | warm | source)) is None
    assert refusal(config_of(tmp_path / "new", warm | source)) is None
    message = "was sampled with rollout.temperature=0.7, and this config has 1.0"
    assert message in refusal(config_of(tmp_path / "new", source))


def test_an_override_that_turns_a_thing_off_takes_the_files_keys_for_it_along():
    in_file = {
        "rollout": {"engine": "vllm", "engine_args": {"a": 1}},
        "ranks": {"policy": "static", "trainers": 2},
        "lora": {"rank": 4, "alpha": 8},
        "epochs": 3,
    }
    values = BASE | in_file | {"output": "/run"}
    overrides = ["rollout.engine=torch", "ranks={policy: elastic}", "lora.rank=null", "steps=1"]
    assert load_config(values, overrides) == config_of("/run", {})
    assert load_changed(values, [("ranks.policy", "static")]).ranks.trainers == 2
    layered = load_config(values, ["ranks={policy: scripted, script: [1]}", "ranks.policy=elastic"])
    assert layered.ranks == config_of("/run", {}).ranks
    for both in permutations(["ranks.policy=elastic", "ranks.trainers=3"]):
        assert "ranks.trainers has no effect" in refusal(load_config(values, both))


def test_an_evaluation_ends_the_files_training_keys_and_refuses_such_an_override():
    trained = config_of("/run", HELD_OUT | {"lora.rank": 4, "checkpoint.start_from": "/parent"})
    evaluation = config_of("/run", HELD_OUT | {"eval.only": True})
    assert load_config(trained, ["eval.only=true"]) == evaluation
    asked = load_config(trained, ["checkpoint.start_from=/other", "eval.only=true"])
    assert "checkpoint.start_from has no effect in an evaluation" in refusal(asked)


def test_an_override_sets_one_entry_of_any_mapping():
    config = config_of("/run", ENVIRONMENT | {"tools.environment_args": {"size": 9}})
    changed = load_config(config, ["tools.environment_args.level=3"])
    assert changed.tools.environment_args == {"size": 9, "level": 3}
    assert load_config(config, ["tools=null"]) == config_of("/run", {})
    with pytest.raises(InputError, match=r"unknown key tools\.max_turns\.level"):
        load_config(config, ["tools.max_turns.level=3"])


def test_a_held_out_set_takes_the_datas_subset_only_of_the_same_dataset():
    sets = {"same": {"path": "openai/gsm8k"}, "other": {"path": "owner/aime"}}
    data = {"data.path": "openai/gsm8k", "data.subset": "main"}
    views = config_of("/run", data | {"eval.sets": sets, "eval.path": "owner/math"}).eval_sets
    subsets = {name: view.data.subset for name, view in views.items()}
    assert subsets == {"": None, "same": "main", "other": None}


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        start = "output: /run\nsteps: 1\nmodel: {name: a/b}\ndata:\n  path: /rows.jsonl\n"
        (tmp_path / "config.yaml").write_text(f"{start}{text}\n")
        return load_config(tmp_path / "config.yaml", overrides)

    return load


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (r'  system_prompt: "Use \boxed{}"', r"line 6: between double quotes, the \boxed of data."),
        (r'  system_prompt: "Use \\ and \frac"', r"the \frac of data.system_prompt"),
        (r'  prompt_template: "{{ a }} \times 2"', "Use single quotes"),
        (r'  system_prompt: "Use \sqrt"', "Put text with backslashes in single quotes"),
        (r'rewards: {function: format, args: {pattern: "\bso\b"}}', "Use single quotes"),
        ("  system_prompt: Answer after #### as a number", "Put the text in single quotes"),
        ("  system_prompt: Answer after # as a number", "would be cut at its #"),
        ("rewards:\n- function: format\n  args:\n    pattern: #### .*", "would be cut at its #"),
        ("tools: {environment_args: {language: no}}", "For that text write 'no', and else false"),
        ("tools: {environment_args: {a: [{version: 3.10}]}}", "write '3.10', and else 3.1"),
    ],
)
def test_text_that_yaml_would_change_gets_a_message(load, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text)


@pytest.mark.parametrize(
    ("text", "overrides", "prompt"),
    [
        (r"  system_prompt: 'Use \boxed{} after ####'", [], r"Use \boxed{} after ####"),
        (r'  system_prompt: "Use \\boxed{}.\nThen\tthink"', [], "Use \\boxed{}.\nThen\tthink"),
        (r'  system_prompt: "\x08oxed \x09imes"', [], "\x08oxed \times"),
        ("  system_prompt: Be brief  # a comment", [], "Be brief"),
        ("  system_prompt: |\n    after #### so", [], "after #### so\n"),
        ("", ["data.system_prompt=Answer after #### so"], "Answer after #### so"),
        ("", ["data.system_prompt=#### first"], "#### first"),
        ("", [r"data.system_prompt=Use \boxed{}"], r"Use \boxed{}"),
    ],
)
def test_text_arrives_as_it_was_meant_and_is_stored_so(load, tmp_path, text, overrides, prompt):
    config = load(text, *overrides)
    assert config.data.system_prompt == prompt
    (tmp_path / "stored.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "stored.yaml") == config


def test_a_free_value_is_what_its_quotes_say_also_in_an_override(load):
    config = load("tools: {environment_args: {language: 'no', version: '3.10', share: 0.5}}")
    assert config.tools.environment_args == {"language": "no", "version": "3.10", "share": 0.5}
    with pytest.raises(InputError, match="write 'no'"):
        load("", "tools.environment_args.language=no")
