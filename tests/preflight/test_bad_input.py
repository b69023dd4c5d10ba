"""Bad input gets one message, before any rank starts and with nothing written."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jobs
import rankshift
import tiny
from rankshift.storage.run_folder import RunFolder

OWN = tiny.TOOLS.with_name("ideas.py")


@pytest.fixture
def refused(make_config, monkeypatch):
    monkeypatch.setattr(
        "rankshift.launch.local.launch", lambda *_: pytest.fail("ranks were started")
    )

    def check(message, *overrides):
        config = make_config(*overrides)
        before = Path(config.output).exists() and jobs.snapshot(config.output)
        with pytest.raises(rankshift.InputError, match=re.escape(message)) as caught:
            rankshift.run(config)
        assert "\n" not in str(caught.value)
        assert (Path(config.output).exists() and jobs.snapshot(config.output)) == before

    return check


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.path=/no/such.jsonl"], "cannot read /no/such.jsonl: No such file"),
        (["data.prompt_column=question"], 'line 1: no column "question" (found: prompt, flat)'),
        (["model.name=/no/such"], "there is no folder /no/such"),
        ([f"model.name={jobs.ROOT}/docs"], "has no config.json"),
        (["rewards=[]"], "rewards is required, since the row has no data_source"),
        (["checkpoint.start_from=/no/such"], "is no checkpoint, and no run that has one"),
        (["eval.sets.a={path: /no/such.csv}"], "eval.sets.a: cannot read /no/such.csv"),
        (["rewards=gsm9k"], "Did you mean gsm8k?"),
        (["rewards=gsm8k"], 'gsm8k needs a column "answer"'),
        (["rewards=/no/such.py:f"], "there is no file /no/such.py"),
        (["rewards=no_such:f"], "No module named 'no_such'"),
        ([f"rewards={tiny.REWARDS}:checksun"], "Did you mean checksum?"),
        (
            ["rewards={function: format}"],
            'format needs a column "pattern", or that key in its args',
        ),
        (["rewards={function: format, args: {pattern: (}}"], "the pattern of format is not valid"),
        (["rewards={function: length, args: {fre: 1}}"], "Did you mean free?"),
        (["data.prompt_template='{question}'"], "uses no column"),
        (["data.prompt_template='{{ question }}'"], 'line 1: no column "question"'),
        (["data.max_prompt_tokens=30"], "data.max_prompt_tokens takes 1 to 30"),
        (["eval.path=/no/such.csv"], "eval.path: cannot read /no/such.csv"),
        (["lora={rank: 2, targets: [q_proj, v]}"], "Those are down_proj, gate_proj, k_proj"),
        (["lora={rank: 2, targets: lm_head}"], "lm_head is not a linear layer inside the model"),
        ([f"tools.functions={tiny.TOOLS}:add"], "does not show the model its tools"),
        ([f"train.loss={tiny.TOOLS.parent}/losses.py:needs_the_batch"], "one sample at a time"),
        ([f"train.advantage={OWN}:one_too_few"], "must return a finite number for each reward"),
        ([f"ranks.policy={OWN}:one_too_few"], "is not a subclass of rankshift.Policy"),
        ([f"ranks.policy={OWN}:Missing"], "ideas.py has no function Missing"),
        (["ranks={policy: static, workers: 3, trainers: 3}"], "3 workers needs 1 to 2 trainers"),
        (["ranks={policy: static, workers: 3, trainers: 0}"], "ranks.trainers is 0"),
        (["ranks={policy: static, workers: 3}"], "ranks.trainers is not set"),
        (["ranks={policy: static, workers: 1, trainers: 1}"], "needs at least 2 workers"),
        (["ranks={policy: static, trainers: 9999}"], "static"),
        (["ranks={policy: scripted, workers: 2, script: [1, 3]}"], "from 1 to the 2 workers"),
        (["ranks={policy: scripted}"], "ranks.script is not set"),
        ([f"output={__file__}/run"], "is not a folder that you can write in"),
    ],
)
def test_something_missing_or_impossible(refused, overrides, message):
    refused(message, *overrides)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a",', "not JSON"),
        (b'["a"]', "not a JSON object"),
        (b'{"prompt": ""}', "the prompt is empty"),
        (b'{"prompt": [{"content": "a"}]}', '"prompt" must hold text'),
        (b'{"prompt": "a", "max_new_tokens": 0}', '"max_new_tokens" must be a whole number'),
        (json.dumps({"prompt": "x" * 600}).encode(), "the prompt has 601 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_by_its_line(refused, tmp_path, line, message):
    (tmp_path / "rows.jsonl").write_bytes(b'{"prompt": "a", "flat": false}\n\n' + line)
    refused(f"rows.jsonl, line 3: {message}", f"data.path={tmp_path}/rows.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("chat_template.jinja", None, "the model has no chat template"),
        ("model.safetensors", None, "has no weights"),
        ("model.safetensors", "cut short", "model.safetensors is damaged"),
        ("config.json", '{"model_type": "t5"}', "t5 is not a causal language model"),
    ],
)
def test_a_model_that_cannot_serve(refused, tiny_model, tmp_path, name, content, message):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / name).write_text(content) if content else (folder / name).unlink()
    refused(message, f"model.name={folder}")


def test_a_token_without_an_embedding_is_named_by_its_row(refused, tiny_model, tmp_path):
    folder, tokenizer = shutil.copytree(tiny_model(), tmp_path / "model"), tiny.make_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)
    (tmp_path / "rows.csv").write_text("prompt,flat\n" + "a,\n" * 5 + "a <new>,\n")
    settings = f"model.name={folder}", f"data.path={tmp_path}/rows.csv"
    refused("line 7: the token '<new>' has the id 260, and the model has only 260", *settings)


@pytest.mark.parametrize("setting", ["rollout.engine=vllm", "train.backend=deepspeed"])
def test_an_engine_that_is_missing(refused, monkeypatch, setting):
    name = setting.split("=")[1]
    monkeypatch.setitem(sys.modules, name, None)
    refused(f"pip install '.[{name}]'", setting)


def test_only_vllm_cannot_give_the_same_bits(make_config):
    assert make_config("train.backend=deepspeed", "reproducible=true").repeats_rollout
    with pytest.raises(
        rankshift.InputError, match=r"reproducible=replay, or rollout\.engine=torch"
    ):
        make_config("rollout.engine=vllm", "reproducible=true")


def test_someone_elses_files_are_not_overwritten(refused, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    refused("would overwrite its config.yaml", f"output={tmp_path}")


def test_a_second_job_in_a_folder(refused, tmp_path):
    with RunFolder(tmp_path).lock.hold():
        refused("another job is running", f"output={tmp_path}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "CONFIG", "rollout.lagg=1"], "Did you mean rollout.lag?"),
        (["run", "CONFIG", "model.name=no/such-model"], "no/such-model is not a folder"),
        (["run", "no-such.yaml"], "cannot read no-such.yaml"),
        (["submit", "CONFIG", "ranks.workers=3"], "the job asks for 4 GPUs"),
        (["submit", "--dry-run", "CONFIG", "data.path=gone"], "No such file"),
        (["demo", "rollout.prompts_per_step=100000000"], "over the limit of 16,777,216 samples"),
        (["demo", "steps=-1"], "steps is -1"),
        (["samples", "."], "is not a run folder"),
    ],
)
def test_the_command_exits_2_with_one_line(make_config, tmp_path, arguments, message):
    config = make_config()
    arguments = [jobs.config_file(config) if word == "CONFIG" else word for word in arguments]
    status, output = jobs.cli(*arguments, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert status == 2
    assert re.fullmatch(f"error: .*{re.escape(message)}.*\n", output)
    assert not Path(config.output).exists()
    assert not list(tmp_path.iterdir())


def test_tasks_that_mpi_has_not_joined_are_refused_before_any_write(make_config):
    config = make_config()
    status, output = jobs.cli("run", jobs.config_file(config), env={"SLURM_STEP_NUM_TASKS": "2"})
    assert status == 2
    assert re.fullmatch("error: .*srun --mpi.*\n", output)
    assert not Path(config.output).exists()


def test_help_loads_neither_torch_nor_mpi():
    command = [sys.executable, "-X", "importtime", "-m", "rankshift", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "submit" in result.stdout
    assert not re.search(r"\| +(torch|mpi4py|transformers)$", result.stderr, re.MULTILINE)
