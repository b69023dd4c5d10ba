"""A run keeps the defaults that it began with. test_released.py does this with real runs."""

import json
import re

import pytest

import rankshift
from rankshift import InputError, api, load_config
from rankshift.commands import sweep
from rankshift.commands.evaluate import evaluate
from rankshift.preflight import check
from rankshift.preflight.branch import warn_of_new_defaults
from rankshift.preflight.resume import Resume
from rankshift.storage import files, sweep_folder
from rankshift.storage.run_folder import RunFolder

FORMER = (4, False)
TODAYS = (None, True)
WRITTEN_OUT = ("tools.max_turns=4", "rollout.keep_special_tokens=false")


def in_force(config):
    return config.tools.max_turns, config.rollout.keep_special_tokens


@pytest.fixture
def file(tmp_path):
    """A config that names neither key."""
    values = {
        "output": str(tmp_path / "run"),
        "steps": 2,
        "model": {"name": "a/b"},
        "data": {"path": "/rows.jsonl"},
        "eval": {"path": "/held-out.jsonl"},
        "rewards": ["gsm8k"],
        "tools": {"functions": "own:add"},
    }
    path = tmp_path / "config.yaml"
    path.write_text(json.dumps(values))
    return path


def store(config):
    """A folder as a job leaves it after one step."""
    folder = RunFolder(config.output)
    folder.checkpoint(1).mkdir(parents=True)
    facts = {
        "versions": {"rankshift": ""},
        "threads": 1,
        "hardware": {"nodes": 1, "workers": 1, "device": "cpu"},
        "sha256": {"model": {}, "data": ""},
    }
    folder.write_manifest(facts, config)
    return folder


def store_as_released(file, *overrides):
    """Release 0.1.0 stored every key's value, and no defaults."""
    folder = store(load_config(file, [*WRITTEN_OUT, "model.vision_tower=unused", *overrides]))
    manifest = folder.read_manifest()
    del manifest["defaults"]
    files.write_json(folder.manifest, manifest)
    return folder


def resumed(config):
    resume = Resume(config)
    resume.check_settings()
    return resume.config


def test_a_new_run_has_no_limit_on_turns_and_keeps_special_tokens(file):
    assert in_force(resumed(load_config(file))) == TODAYS
    store(load_config(file))
    assert in_force(resumed(load_config(file))) == TODAYS


@pytest.mark.parametrize("command", [rankshift.run, rankshift.submit, api.batch_script])
def test_an_older_run_goes_on_with_its_own_defaults(file, command, monkeypatch):
    def check_inputs(config, *_, **__):
        raise InputError(f"it got {in_force(config)}")

    monkeypatch.setattr(check, "check_inputs", check_inputs)
    monkeypatch.setattr(api.slurm.Submission, "check", lambda _: None)
    store_as_released(file)
    with pytest.raises(InputError, match=re.escape(f"it got {FORMER}")):
        command(load_config(load_config(file), ["steps=3"]))


def test_a_key_that_is_newer_than_the_run_has_its_former_default(file):
    folder = store_as_released(file)
    manifest = folder.read_manifest()
    del manifest["config"]["rollout"]["keep_special_tokens"]
    files.write_json(folder.manifest, manifest)
    assert in_force(folder.read_config()) == FORMER
    assert in_force(resumed(load_config(file))) == FORMER


def test_a_key_that_is_written_is_obeyed_or_refused(file):
    store_as_released(file)
    assert in_force(resumed(load_config(file, WRITTEN_OUT))) == FORMER
    with pytest.raises(InputError, match=r"tools\.max_turns=4, and this config has null"):
        resumed(load_config(file, ["tools.max_turns=null"]))
    with pytest.raises(InputError, match="keep_special_tokens=false, and this config has true"):
        resumed(load_config(file, ["rollout.keep_special_tokens=true"]))


def test_deleting_a_line_does_not_keep_what_it_said(file, tmp_path):
    store_as_released(file, "tools.max_turns=7")
    with pytest.raises(InputError, match=r"tools\.max_turns=7, and this config has 4"):
        resumed(load_config(file))
    newer = f"output={tmp_path / 'newer'}"
    store(load_config(file, [newer, "tools.max_turns=4"]))
    with pytest.raises(InputError, match=r"tools\.max_turns=4, and this config has null"):
        resumed(load_config(file, [newer]))


@pytest.mark.parametrize("max_turns", [4, 7])
def test_an_older_run_without_tools_resumes_whatever_limit_it_has_stored(file, max_turns):
    store_as_released(file, "tools=null", f"tools={{max_turns: {max_turns}}}")
    assert in_force(resumed(load_config(file, ["tools=null"]))) == (None, False)


def test_the_config_that_an_older_run_has_stored_still_starts_a_new_one(file, tmp_path):
    folder = store_as_released(file, "tools.functions=[]")
    config = load_config(folder.config, [f"output={tmp_path / 'new'}"])
    assert in_force(resumed(config)) == FORMER


def test_a_replay_of_an_older_run_may_leave_the_keys_out(file, tmp_path):
    source = store_as_released(file)
    replay = [f"output={tmp_path / 'new'}", f"rollout.replay_from={source.root}", "eval=null"]
    assert resumed(load_config(file, replay)).rollout.replay_from == str(source.root)
    with pytest.raises(InputError, match=r"was sampled with tools\.max_turns=4"):
        resumed(load_config(file, [*replay, "tools.max_turns=5"]))


@pytest.mark.parametrize("overrides", [[], ["output=elsewhere"]])
def test_an_evaluation_samples_as_the_run_of_its_config_did(file, overrides):
    def run(config, _):
        raise InputError(f"it got {in_force(config)}")

    with pytest.raises(InputError, match=re.escape(f"it got {TODAYS}")):
        evaluate(file, overrides, run)
    store_as_released(file)
    with pytest.raises(InputError, match=re.escape(f"it got {FORMER}")):
        evaluate(file, overrides, run)


def test_a_branch_gets_todays_defaults_and_is_told_of_its_parents(file, tmp_path, warnings):
    checkpoint = store_as_released(file).checkpoint(1)
    branch = [f"output={tmp_path / 'branch'}", f"checkpoint.start_from={checkpoint}"]
    warn_of_new_defaults(resumed(load_config(file, [*branch, *WRITTEN_OUT])), checkpoint)
    assert warnings == []
    config = resumed(load_config(file, branch))
    assert in_force(config) == TODAYS
    warn_of_new_defaults(config, checkpoint)
    assert [line.rpartition(" set ")[2] for line in warnings] == [f"{k}." for k in WRITTEN_OUT]


def test_a_run_that_joins_an_older_sweep_gets_the_defaults_of_the_others(file, monkeypatch):
    seen = []

    def check_inputs(config, *_, **__):
        seen.append(in_force(config))
        raise InputError("far enough")

    monkeypatch.setattr(check, "check_inputs", check_inputs)
    root = file.with_name("sweep")
    path = file.with_name("sweep.yaml")
    path.write_text(json.dumps({"base": str(file), "output": str(root), "grid": {"seed": [1]}}))

    def defaults_of_the_next_run():
        with pytest.raises(InputError, match="far enough"):
            sweep.run(path, [], False, api.run_with)
        return seen.pop()

    assert defaults_of_the_next_run() == TODAYS
    sweep_folder.write(root, {"seed": [0]})
    assert defaults_of_the_next_run() == TODAYS
    files.write_json(root / "sweep.json", {"format": 1, "grid": {"seed": [0]}})
    assert defaults_of_the_next_run() == FORMER
    sweep_folder.write(root, {"seed": [0]})
    assert defaults_of_the_next_run() == FORMER
