"""Reading configs and overrides."""

import re
import runpy

import pytest

import jobs
from rankshift import InputError, load_config
from rankshift.config import dotted_keys
from rankshift.config.loading import dump_config

SMALLEST = "output: out\nsteps: 3\nmodel: {name: a/b}\ndata: {path: d.jsonl}\nrewards: [gsm8k]\n"
BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, *overrides):
        (tmp_path / "config.yaml").write_text(text)
        return load_config("config.yaml", overrides)

    return load


def test_numbers_and_times_are_read_as_people_mean_them(load):
    config = load(SMALLEST + "train: {learning_rate: 2e-5}\nslurm:\n  time: 12:00:00\n")
    assert (config.train.learning_rate, config.slurm.time) == (2e-5, "12:00:00")
    config = load(SMALLEST, "train.learning_rate=1E-3", "slurm.time=30:00", "slurm.account=007")
    assert (config.train.learning_rate, config.slurm.time) == (1e-3, "30:00")
    assert config.slurm.account == "007"


def test_an_override_keeps_the_rest_of_its_section(load):
    config = load(
        SMALLEST + "rollout: {lag: 2}\nranks:\n", "rollout.temperature=2", "ranks.workers=3"
    )
    assert (config.rollout.lag, config.rollout.temperature, config.ranks.workers) == (2, 2, 3)


def test_paths_start_at_the_working_directory(load, tmp_path):
    config = load(SMALLEST, "rewards=[gsm8k, r.py:f, a.b:f]", "output=2026-01-02")
    assert (config.output, config.data.path) == (f"{tmp_path}/2026-01-02", f"{tmp_path}/d.jsonl")
    assert config.rewards == ["gsm8k", f"{tmp_path}/r.py:f", "a.b:f"]
    assert config.model.name == "a/b"


def test_a_saved_config_reads_back_the_same(load):
    config = load(SMALLEST, "slurm.account='1e5'", "slurm.time=90", "output='é: #1'")
    assert load(dump_config(config)) == config


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (SMALLEST + "train: {learnig_rate: 1}", [], "Did you mean train.learning_rate?"),
        (SMALLEST.replace("steps", "step"), [], "unknown key step. Did you mean steps?"),
        (SMALLEST + "rolout: {lag: 1}", [], "Did you mean rollout?"),
        (SMALLEST + "rollout.lag: 1", [], "write lag inside the section rollout"),
        (SMALLEST, ["train.lag=1"], "unknown key train.lag. Did you mean rollout.lag?"),
        (SMALLEST, ["steps"], '"steps" is not an override'),
        (SMALLEST, ["steps=0"], "steps is 0. It should be greater than or equal to 1."),
        (SMALLEST, ["steps=true"], "steps is True. It should be a valid integer."),
        (SMALLEST, ["ranks.workers=many"], "It should be a valid integer or 'auto'."),
        (SMALLEST, ["ranks.policy=fast"], "not built in (elastic, static, colocated, scripted)"),
        (SMALLEST, ["reproducible=true", "rollout.order=first_done"], "Set reproducible=replay"),
        (SMALLEST, ["rollout={order: first_done, lag: 3, max_age: 2}"], "must be at least lag, 3"),
        (SMALLEST, ["train.updates_per_step=5"], "does not cut the 32 rollout.prompts_per_step"),
        (SMALLEST, ["eval.sets.a.pth=b"], "unknown key eval.sets.a.pth. A set has path, "),
        (SMALLEST.replace("steps: 3", ""), [], "steps is required, or else epochs"),
        (SMALLEST, ["train.loss=bnpo"], "its result would depend on how a step is split"),
        (SMALLEST, ["train.loss=gspoo"], "Did you mean gspo?"),
        (SMALLEST, ["rewards=[a, {function: b, wieght: 1}]"], "unknown key rewards.1.wieght"),
        (SMALLEST, ["rewards={function: b, weight: x}"], "rewards.0.weight is 'x'"),
        (SMALLEST, ["eval.pass_reward=math"], "and the rewards are gsm8k"),
        (SMALLEST, ["slurm.time=2h"], "slurm.time: 2h is not a Slurm time."),
        (SMALLEST, ["model=gpt2"], "model is a section, with the keys name, revision, dtype, "),
        (SMALLEST.replace("data: {path: d.jsonl}", ""), [], "data.path is required."),
        (SMALLEST + "steps: 4", [], "config.yaml, line 6: not valid YAML: steps is given twice."),
        (SMALLEST + "seed: [1", [], "config.yaml, line 6: not valid YAML"),
        pytest.param(SMALLEST + "#" * 2**20, [], "is over 1 MiB", id="large"),
        pytest.param(SMALLEST + BOMB, [], "expands to over 100,000 values", id="alias bomb"),
        (SMALLEST + "seed: &a [*a]", [], "contains itself"),
        ("", [], "must hold keys and values"),
    ],
)
def test_a_mistake_is_named(load, text, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text, *overrides)


@pytest.mark.parametrize("path", sorted(jobs.ROOT.glob("examples/*.yaml")), ids=lambda p: p.name)
def test_every_example_loads(path):
    assert load_config(path).steps or load_config(path).epochs


def test_the_reference_is_what_the_schema_generates():
    keys = runpy.run_path(jobs.ROOT / "docs/keys.py")
    assert keys["PAGE"].read_text() == keys["page"](), "run `make docs`"


def test_the_table_for_trl_and_verl_names_only_keys_that_exist():
    lines = (jobs.ROOT / "docs/migrating.md").read_text().splitlines()
    ours = " ".join(line.split("|")[3] for line in lines if line.startswith("|"))
    assert set() < set(re.findall(r"`(\w+\.\w+)", ours)) <= set(dotted_keys())
