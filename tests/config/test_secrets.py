"""A secret in any setting that takes free values reaches nothing that others can read."""

import json
import os
import stat

import pytest

import jobs
import rankshift
from rankshift.config import private
from rankshift.config.private import label, private_settings
from rankshift.preflight.resume import Resume
from rankshift.report.page import write_report
from rankshift.storage.run_folder import RunFolder

MARK = "s3cr3t"
LEAKY = jobs.TESTS / "leaky.py"
SETTINGS = {
    "rewards": [
        {
            "function": f"{LEAKY}:judged",
            "args": {"key": {"from_env": "JUDGE_KEY"}, "stored": f"{MARK}-reward"},
        }
    ],
    "tools": {
        "environment": f"{LEAKY}:Door",
        "environment_args": {"login": {"tokens": [f"{MARK}-environment"]}},
    },
    "model": {"chat_template_kwargs": {"unused": f"{MARK}-template", "enable_thinking": False}},
    "slurm": {
        "env": {"HF_TOKEN": f"{MARK}-env"},
        "sbatch_options": [f"--comment={MARK}-sbatch"],
        "srun_options": ["--export", f"KEY={MARK}-srun"],
        "wrapper": ["env", f"KEY={MARK}-wrapper"],
    },
    "tracking": {"report_to": ["tensorboard", "wandb"]},
}
OVERRIDES = [f"{key}={json.dumps(value)}" for key, value in SETTINGS.items()]


@pytest.fixture(scope="module")
def story(make_config):
    """A run, a branch of it and a run that crashes, with the overrides on the command line."""
    umask = os.umask(0o022)
    plain = make_config("steps=2", "rollout.prompts_per_step=7", model="tools")
    run = rankshift.load_config(plain, OVERRIDES)
    branch = [f"output={run.output}-branch", f"checkpoint.start_from={run.output}", "steps=3"]
    crash = f"rewards={{function: {LEAKY}:crashes, args: {{key: {MARK}-crash}}}}"
    path = jobs.config_file(plain)
    commands = [
        ["run", path, *OVERRIDES],
        ["run", path, *OVERRIDES, *branch, "tracking.report_to=[]"],
        ["run", path, f"output={run.output}-crashed", crash],
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUDGE_KEY", f"{MARK}-variable")
        status, output = jobs.finish(jobs.start_commands(1, commands))
    assert (status, "the judge refuses" in output) == (1, True), output
    folders = [RunFolder(f"{run.output}{end}") for end in ("", "-branch", "-crashed")]
    for folder in folders:
        write_report([folder], folder.root / "report.html")
    os.umask(umask)
    return run, folders, output


def test_the_story_has_a_secret_in_every_setting_that_takes_free_values(story):
    without = {each.key for each in private_settings(story[0]) if MARK not in str(each.value)}
    assert without == {"rollout.engine_args", "agent.args"}
    with_vllm = ["rollout.engine=vllm", f"rollout.engine_args.hf_token={MARK}"]
    with_agent = ["agent.function=agents:solve", f"agent.args.token={MARK}"]
    other = rankshift.load_config(story[0], with_vllm + with_agent)
    assert MARK not in str(private.public_values(other))


def test_only_two_files_hold_a_secret_and_only_their_owner_can_read_them(story):
    for folder in story[1]:
        contents = {path: path.read_bytes() for path in folder.root.rglob("*") if path.is_file()}
        holders = {path for path, content in contents.items() if MARK.encode() in content}
        assert holders == {folder.config, folder.private}
        assert {stat.S_IMODE(path.stat().st_mode) for path in holders} == {0o600}
        assert not any(f"{MARK}-variable".encode() in content for content in contents.values())
    assert any(story[1][0].root.glob("wandb/*/*.wandb"))
    assert stat.S_IMODE(story[1][0].manifest.stat().st_mode) == 0o644


def test_an_error_that_quotes_a_secret_shows_its_key_and_no_escape_code(story):
    _, (run, _, crashed), output = story
    assert MARK not in output
    assert "\x1b" not in output
    assert "?token=<tools.environment_args.login.tokens>" in run.log.read_text()
    assert any("?token=<tools" in sample.get("lost", "") for sample in jobs.samples(story[0]))
    assert r"\x1b[31mthe judge refuses <rewards.0.args.key>" in crashed.failure.read_text()


def test_the_manifest_and_the_report_show_the_names(story):
    folder = story[1][0]
    config = folder.read_manifest()["config"]
    assert config["slurm"]["env"] == {"HF_TOKEN": "(hidden)"}
    assert config["slurm"]["sbatch_options"] == ["--comment=(hidden)"]
    assert config["model"]["chat_template_kwargs"]["enable_thinking"] is False
    assert config["rewards"][0]["args"] == {"key": {"from_env": "JUDGE_KEY"}, "stored": "(hidden)"}
    assert "HF_TOKEN: (hidden)" in (folder.root / "report.html").read_text()


def test_a_resume_compares_the_values_and_names_none(story):
    run = story[0]
    assert story[1][0].read_config() == run
    assert Resume(run).is_finished()
    changed = rankshift.load_config(run, [f"tools.environment_args.login={MARK}"])
    with pytest.raises(rankshift.InputError, match=r"other values in tools\.environment_args\. A"):
        Resume(changed).is_finished()


def test_a_variable_that_is_not_set_is_named_before_any_rank_starts(story, tmp_path):
    config = rankshift.load_config(story[0], [f"output={tmp_path}/run"])
    message = r"rewards\.0\.args\.key comes from the variable JUDGE_KEY, which is not set"
    with pytest.raises(rankshift.InputError, match=message):
        rankshift.run(config)


def test_a_value_of_the_wrong_type_is_not_quoted(make_config):
    with pytest.raises(rankshift.InputError, match=r"^slurm\.env is not valid") as caught:
        make_config(f"slurm.env.KEY=[{MARK}]")
    assert MARK not in str(caught.value)


def test_a_sweeps_labels_tell_values_apart_without_showing_them():
    rewards = [[{"function": "f", "args": {"key": f"{MARK}-{n}", "level": 3}}] for n in (1, 2)]
    first, second = (label("rewards", each) for each in rewards)
    assert MARK not in str([first, second, label("slurm.env", {"KEY": MARK})])
    assert first != second
    assert first[0]["args"]["level"] == 3
    assert label("tools.environment_args.game", "chess") == "chess"
