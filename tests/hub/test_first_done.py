"""Jobs that train on what finishes first: through resizes and kills, and as a replay."""

import json
import shutil
from collections import Counter
from pathlib import Path

import h5py
import psutil
import pytest

import jobs
import rankshift
import reference
import tiny
from rankshift.hub.alarms import Alarms
from rankshift.report.page import write_report
from rankshift.storage.run_folder import RunFolder

STEPS, PROMPTS = 12, 4
EVERY_STEP = "checkpoint={every: 1, keep: 99}"


def kill_at(steps, workers, config):
    process = jobs.start_ranks(workers, [config])
    assert any(line.startswith(f"step {steps}/") for line in process.stdout)
    for victim in psutil.Process(process.pid).children():
        victim.kill()
    jobs.finish(process)


@pytest.fixture(scope="module")
def runs(make_config, tmp_path_factory):
    """Every fifth prompt's answers are 30 times as long as the others'."""
    data = tmp_path_factory.mktemp("data") / "prompts.jsonl"
    rows = (
        {"prompt": f"row {n}", "flat": n % 7 == 6, "max_new_tokens": 3 if n % 5 else 90}
        for n in range(STEPS * PROMPTS)
    )
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    first_done = f"rollout={{order: first_done, lag: 2, max_age: 4, prompts_per_step: {PROMPTS}}}"
    uneven = first_done, f"data={{path: {data}, shuffle: false}}", "rollout.ignore_eos=true"
    killed = make_config(*uneven, f"steps={STEPS}", EVERY_STEP, "reproducible=replay")
    for steps, workers, script in ((4, 2, [1, 2]), (8, 1, [1])):
        resizing = f"ranks={{policy: scripted, script: {script}}}"
        kill_at(steps, workers, rankshift.load_config(killed, [resizing]))
    held_out = f"eval={{path: {data}, every: 2, max_prompts: 3}}"
    resizing = "ranks={policy: scripted, script: [1, 3, 2]}"
    runs = {
        "killed": rankshift.load_config(killed, [resizing]),
        "elastic": make_config(*uneven, EVERY_STEP, held_out, "steps=5"),
        "colocated": make_config(*uneven, EVERY_STEP, "ranks.policy=colocated", model="windowed"),
        "tools": make_config(first_done, EVERY_STEP, resizing, *tiny.WITH_TOOLS, model="tools"),
    }
    commands = [["run", jobs.config_file(config)] for config in runs.values()]
    status, output = jobs.finish(jobs.start_commands(3, commands))
    assert status == 0, output
    # A replay must do without it.
    data.unlink()
    return runs


@pytest.mark.parametrize("name", ["killed", "elastic", "colocated", "tools"])
def test_each_step_has_the_gradient_of_one_process_over_its_stored_samples(runs, name):
    config = runs[name]
    reference.check_run(config, *reference.replay(config, jobs.samples(config)), tolerance=1e-4)


def test_two_kills_and_three_sizes_train_each_prompt_exactly_once(runs):
    samples = jobs.samples(config := runs["killed"])
    assert Path(config.output, "logs/run.log").read_text().count("resuming after") == 2
    assert Counter(s["row"] for s in samples) == dict.fromkeys(range(STEPS * PROMPTS), 3)
    assert Counter(s["step"] for s in samples) == dict.fromkeys(range(STEPS), 3 * PROMPTS)
    assert all(s["row"] < (s["step"] + 3) * PROMPTS for s in samples)
    assert all(len(s["completion_ids"]) == (3 if s["row"] % 5 else 90) for s in samples)
    # Long answers are passed over, and outlive their first version.
    assert any(s["row"] // PROMPTS < s["step"] for s in samples)
    assert any(len(set(s["token_versions"])) > 1 for s in samples)
    with h5py.File(RunFolder(config.output).archive(0)) as file:
        assert len(file["token_versions"]) == len(file["tokens"])


def test_metrics_and_the_report_show_the_tokens_age_and_what_was_handed_back(runs, tmp_path):
    samples, lines = jobs.samples(config := runs["colocated"]), jobs.metrics(config)
    for line in lines:
        ages = [
            s["step"] - v for s in samples if s["step"] == line["step"] for v in s["token_versions"]
        ]
        assert line["sampling/token_age/mean"] == pytest.approx(sum(ages) / len(ages))
        assert line["sampling/token_age/max"] == max(ages)
    assert sum(line["sampling/handed_back/tokens"] for line in lines) > 0
    write_report([RunFolder(config.output)], tmp_path / "a.html")
    assert "<h2>Samples handed back</h2>" in (tmp_path / "a.html").read_text()


def test_samples_take_their_turns_with_tools_each_at_its_own_pace(runs):
    reference.check_tool_turns(runs["tools"])


def test_an_evaluation_is_all_by_the_version_that_it_names(runs):
    samples = list(
        map(json.loads, jobs.cli("samples", "--eval", runs["elastic"].output)[1].splitlines())
    )
    assert Counter(sample["step"] for sample in samples) == {0: 3, 2: 3, 4: 3, 5: 3}
    assert all(set(sample["token_versions"]) == {sample["step"]} for sample in samples)


@pytest.mark.parametrize(
    "workers", [pytest.param(1, marks=pytest.mark.long), 2, pytest.param(3, marks=pytest.mark.long)]
)
def test_a_replay_on_any_number_of_workers_gives_the_same_bits_unless_a_stored_reward_has_changed(
    runs, tmp_path, workers
):
    changed = RunFolder(shutil.copytree(runs["killed"].output, tmp_path / "changed"))
    with h5py.File(changed.archive(5), "r+") as file:
        samples = file["samples"][()]
        samples["reward"][0] += 0.25
        file["samples"][()] = samples
    commands = [
        ["reproduce", runs["killed"].output, f"output={tmp_path}/first"],
        ["reproduce", changed.root, f"output={tmp_path}/second"],
    ]
    status, output = jobs.finish(jobs.start_commands(workers, commands))
    assert (status, output.count("reproduced: the weights are the same bits")) == (1, 1), output
    assert "not reproduced: step 5 is the first that differs" in output
    assert f"results are in {tmp_path}/second" in output


@pytest.mark.parametrize(("later", "count"), [(0.05, 0), (0.2, 1)])
def test_a_gap_that_grows_gets_one_warning(make_config, warnings, later, count):
    alarms = Alarms(make_config(), [])
    calm = {"completions/clipped_ratio": 0, "frac_reward_zero_std": 0, "reward_timeouts": 0}
    calm["completions/stripped_ratio"] = 0
    for step, gap in enumerate([0.0] + [0.02] * 15 + [later] * 15):
        line = {"step": step, "sampling/sampling_logp_difference/mean": gap}
        alarms.check(calm | line | {"grad_norm": 1, "loss": 0})
    assert len(warnings) == count
    assert all("has grown from 0.020 to 0.200 nats" in warning for warning in warnings)
