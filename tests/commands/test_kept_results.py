"""No command destroys or mixes up a result, or a file that it did not write."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import jobs
import rankshift
from rankshift import InputError, JobError, cli
from rankshift.commands.export import export_step
from rankshift.commands.reproduce import reproduce
from rankshift.report.seeds import Spread, settings_in
from rankshift.report.sweep_table import Table
from rankshift.slurm import status
from rankshift.storage import checkpoints, files, new_folder, sweep_folder
from rankshift.storage.run_folder import RunFolder

IN_ORDER = "reproducible=true", "data.shuffle=false", "rollout.prompts_per_step=4"


@pytest.fixture(autouse=True)
def signals_stay_as_they_are(monkeypatch):
    """`rankshift samples` would let a closed pipe end the tests' own process."""
    monkeypatch.setattr(cli, "signal", Mock())


def changed(config, *overrides):
    return rankshift.load_config(config, overrides)


@pytest.fixture(scope="module")
def runs(make_config, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept")
    rows = (json.dumps({"prompt": f"new {n}", "flat": False}) + "\n" for n in range(12))
    (folder / "new.jsonl").write_text("".join(rows))
    parent = make_config(*IN_ORDER, "steps=2", "checkpoint.keep=1")
    start = *IN_ORDER, f"checkpoint.start_from={parent.output}"
    timed = "reproducible=replay", "rollout={order: first_done, lag: 2}", "epochs=1"
    own_base = f"model.name={shutil.copytree(tiny_model(), folder / 'base')}"
    runs = {
        "parent": parent,
        "branch": make_config(*start, "steps=3"),
        "new data": make_config(*start, "epochs=1", f"data.path={folder}/new.jsonl"),
        "smaller steps": make_config(*start, "steps=4", "rollout.prompts_per_step=2"),
        "LoRA": make_config("steps=1", "lora.rank=2", own_base, f"eval.path={parent.data.path}"),
        "source": make_config(*timed),
    }
    runs["replay"] = make_config(*timed, f"rollout.replay_from={runs['source'].output}")
    base = jobs.config_file(make_config("steps=1", "reproducible=true"))
    sweep = {"base": base, "output": str(folder / "sweep"), "grid": {"seed": [0]}}
    (folder / "sweep.yaml").write_text(json.dumps(sweep))
    commands = [["run", jobs.config_file(config)] for config in runs.values()]
    commands += [
        ["run", jobs.config_file(parent), "steps=4"],
        ["run", jobs.config_file(runs["branch"]), "steps=4"],
        ["run", jobs.config_file(runs["new data"]), "epochs=2"],
        ["reproduce", runs["branch"].output],
        ["sweep", "--local", folder / "sweep.yaml"],
        ["reproduce", folder / "sweep/seed=0"],
        ["evaluate", jobs.config_file(runs["LoRA"]), f"output={folder}/evaluation"],
    ]
    code, output = jobs.finish(jobs.start_commands(1, commands))
    assert code == 0, output
    return runs | {"output": output, "folder": folder}


def rows_of(config):
    return [sample["row"] for sample in jobs.samples(config) if sample["sample"] == 0]


def test_a_branch_of_a_run_folder_outlasts_its_parents_pruning(runs, capsys):
    parent, branch = runs["parent"], runs["branch"]
    assert RunFolder(parent.output).checkpoints() == [jobs.checkpoint(parent, 4)]
    recorded = RunFolder(branch.output).read_config().checkpoint.start_from
    assert recorded == str(jobs.checkpoint(parent, 2))
    assert jobs.learned(branch)[:2] == jobs.learned(parent)[:2]
    assert runs["output"].count("reproduced: the weights are the same bits") == 2
    assert status.of_run(Path(branch.output)).state == "finished"
    for command in ("samples", "report"):
        cli.app([command, branch.output], standalone_mode=False)
    assert "lost" not in capsys.readouterr().err


def test_a_branch_begins_new_data_at_its_first_row_also_after_a_resume(runs):
    assert rows_of(runs["new data"]) == [*range(12), *range(12)]
    assert jobs.metrics(runs["new data"])[-1]["epoch"] == 2


def test_a_branch_with_smaller_steps_goes_on_at_its_parents_next_row(runs):
    assert rows_of(runs["smaller steps"]) == [8, 9, 10, 11]


def test_a_runs_own_config_replays_it_whatever_its_order(runs):
    expected = jobs.summary(runs["source"])
    assert jobs.summary(runs["replay"])["weights_sha256"] == expected["weights_sha256"]
    assert expected["steps"] == 3


def test_a_reproduction_lies_outside_its_sweep(runs):
    inside = {path.name for path in (runs["folder"] / "sweep").iterdir()}
    assert inside == {"seed=0", "sweep.json"}
    assert (runs["folder"] / "sweep-reproduced/seed=0/summary.json").exists()


@pytest.fixture
def refused(monkeypatch):
    monkeypatch.setattr("rankshift.launch.local.launch", lambda *_: pytest.fail("ranks started"))

    def check(config, message):
        before = jobs.snapshot(config.output)
        with pytest.raises(rankshift.InputError, match=re.escape(message)):
            rankshift.run(config)
        assert jobs.snapshot(config.output) == before

    return check


@pytest.fixture
def copy(runs, tmp_path):
    """A finished run of 4 steps, in a folder of its own."""
    shutil.copytree(runs["parent"].output, tmp_path / "run")
    return changed(runs["parent"], f"output={tmp_path}/run", "steps=4")


@pytest.mark.parametrize(
    "lost",
    [
        ["checkpoints"],
        ["checkpoints/step-000004"],
        ["checkpoints/step-000004", "summary.json"],
        ["checkpoints/step-000004", "summary.json", "model"],
        ["checkpoints", "summary.json", "model", "logs"],
    ],
    ids=" ".join,
)
def test_a_run_that_has_lost_its_checkpoints_does_not_start_over(copy, refused, lost):
    for name in lost:
        files.remove(Path(copy.output, name))
    refused(changed(copy, "steps=9"), "has lost the checkpoint that it would go on from")


def test_a_parent_or_an_evaluation_is_refused_in_a_trained_folder(runs, copy, refused):
    start = f"checkpoint.start_from={runs['branch'].output}"
    refused(changed(copy, "steps=9", start), "checkpoint.start_from would have no effect")
    only = changed(copy, f"eval={{only: true, path: {copy.data.path}}}")
    refused(only, "holds a trained run, which eval.only=true would overwrite")


def test_an_evaluations_folder_takes_no_other_model_setting_or_training(runs, refused, tiny_model):
    evaluation = RunFolder(runs["folder"] / "evaluation").read_config()
    refused(changed(evaluation, f"model.name={tiny_model('qwen2')}"), "with model.name=")
    refused(changed(evaluation, "eval.temperature=0"), "with eval.temperature=null")
    refused(changed(evaluation, "eval.only=false", "steps=2"), "holds an evaluation")


def test_another_base_model_is_refused_for_an_adapter_and_for_a_replay(runs, refused, tmp_path):
    other = shutil.copytree(runs["LoRA"].model.name, tmp_path / "model")
    weights = {name: 2 * values for name, values in load_file(other / "model.safetensors").items()}
    save_file(weights, other / "model.safetensors", {"format": "pt"})
    elsewhere = f"model.name={other}", f"output={tmp_path}/run"
    start = f"checkpoint.start_from={runs['LoRA'].output}"
    refused(changed(runs["LoRA"], *elsewhere, start, "steps=2"), "was trained on other weights")
    refused(changed(runs["replay"], *elsewhere), "is not the model from which")


def test_steps_and_epochs_that_disagree_are_refused(make_config, refused):
    refused(make_config("steps=9", "epochs=1"), "steps is 9, and epochs=1 makes 3")


def test_commands_at_the_same_moment_each_get_a_folder_of_their_own(tmp_path):
    def take(number):
        with new_folder.beside(tmp_path / "run", "evaluation") as folder:
            (folder / "result").write_text(str(number))
        return folder

    with ThreadPoolExecutor(16) as threads:
        folders = list(threads.map(take, range(64)))
    assert [int((folder / "result").read_text()) for folder in folders] == list(range(64))


def test_a_shard_that_cannot_be_read_for_a_moment_is_no_damage(copy, monkeypatch):
    checkpoint = checkpoints.Checkpoint(jobs.checkpoint(copy, 4))
    shard = checkpoint.path / "rank-00000.safetensors"
    expected = load_file(shard)["master/0"].clone()
    away = shard.rename(shard.with_name("away"))
    monkeypatch.setattr(checkpoints.time, "sleep", lambda _: None)
    with pytest.raises(rankshift.JobError, match=f"cannot read {shard}"):
        checkpoint.read("master", 0, torch.empty(4096))
    monkeypatch.setattr(checkpoints.time, "sleep", lambda _: away.rename(shard))
    checkpoint.read("master", 0, found := torch.empty(4096))
    assert torch.equal(found, expected)


def test_a_sweeps_table_takes_the_evaluations_of_the_last_steps(tmp_path):
    sweep_folder.write(tmp_path, {"seed": [0]})
    (folder := RunFolder(tmp_path / "seed=0")).root.mkdir()
    files.write_json(folder.summary, {"steps": 30})
    scores = {0: 0.0, 20: 0.3, 25: 0.6, 30: 0.8}
    files.write_lines(folder.evaluations, [{"step": s, "eval_pass@1": scores[s]} for s in scores])
    settings = settings_in([tmp_path], [])
    tables = [Table(settings, ["eval_pass@1"], last, Spread.CI95) for last in (1, 10, 11, 99)]
    means = [table.rows[0].results[0].mean for table in tables]
    assert means == pytest.approx([0.8, 0.7, 1.7 / 3, 1.7 / 3])


OWN_FILES = [
    *("config.yaml", "manifest.json", "private.json", "metrics.jsonl", "eval.jsonl", "trace.json"),
    *("summary.json", "model/a", "parent/a", "checkpoints/a", "reward-code/a", "sweep.json"),
    *("logs/run.log", "logs/failure.txt", "logs/attempts.jsonl", "logs/lock", "logs/slurm.log"),
    "logs/tensorboard/a",
]


def write_own(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"mine": 1}\n')


@pytest.mark.parametrize("name", OWN_FILES)
def test_a_run_is_refused_where_it_would_overwrite_a_file_of_the_users(
    make_config, refused, tmp_path, name
):
    write_own(tmp_path, [name])
    refused(make_config(f"output={tmp_path}"), "Choose another output")


def test_a_rewind_removes_only_its_own_halves(copy):
    folder = RunFolder(copy.output)
    write_own(folder.root, [".notes.partial", ".model.partial/a", ".model.x7.partial/new/a"])
    folder.rewind(4)
    assert [path.name for path in folder.root.glob(".*")] == [".notes.partial"]


@pytest.mark.parametrize("kind", ["finished", "without checkpoints", "the user's own"])
def test_no_command_changes_or_removes_a_file(runs, copy, tmp_path, monkeypatch, kind):
    root = Path(copy.output)
    if kind == "without checkpoints":
        shutil.rmtree(root / "checkpoints")
    if kind == "the user's own":
        shutil.rmtree(root)
        write_own(root, OWN_FILES)
    write_own(root, ["report.html", "paper.tex"])
    config, output = jobs.config_file(copy), f"output={root}"
    sweep = runs["folder"] / "sweep"
    monkeypatch.chdir(root)
    monkeypatch.setattr("rankshift.launch.local.launch", lambda *_: pytest.fail("ranks started"))
    before = jobs.snapshot(root)
    for words, statuses in [
        (["run", config], (0, 2)),
        (["run", config, "seed=1", "steps=9"], (2,)),
        (["demo", output], (2,)),
        (["submit", config], (0, 2)),
        (["evaluate", config, f"eval.path={copy.data.path}", output], (2,)),
        (["reproduce", runs["branch"].output, output], (2,)),
        (["sweep", "--local", f"{sweep}.yaml", output], (2,)),
        (["export", runs["branch"].output, "--output", root], (2,)),
        (["report", root], (2,)),
        (["report", runs["branch"].output, runs["parent"].output], (2,)),
        (["report", runs["branch"].output, "--output", root / "metrics.jsonl"], (2,)),
        (["report", sweep, "--output", root / "paper.html"], (2,)),
        (["status", root], (0, 2)),
        (["samples", root], (0, 2)),
        (["simulate", root], (0, 2)),
        (["batch-loop", config], (0,)),
    ]:
        monkeypatch.setattr(sys, "argv", ["rankshift", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        assert ending.value.code in statuses, words
        assert jobs.snapshot(root) == before, words


def test_a_report_replaces_an_earlier_one(runs, tmp_path):
    for folder in (runs["folder"] / "sweep", runs["folder"] / "sweep", runs["parent"].output):
        cli.app(["report", str(folder), f"--output={tmp_path}/a.html"], standalone_mode=False)
    assert runs["parent"].output in (tmp_path / "a.html").read_text()


@pytest.fixture
def finished(runs):
    """A finished run under LoRA, whose base model is in a folder of its own."""
    return runs["LoRA"]


def test_export_refuses_a_place_that_it_would_damage_or_cannot_write(
    finished, tmp_path, monkeypatch
):
    run = Path(finished.output)
    (tmp_path / "file").write_text("mine")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    before = jobs.snapshot(tmp_path), jobs.snapshot(run)
    for output, message in {
        tmp_path: "is not empty",
        tmp_path / "file": "is not empty",
        run / "model": "is not empty",
        tmp_path / "file/inside": "file is not a folder that you can write in",
        Path(): "cannot be replaced",
    }.items():
        with pytest.raises(InputError, match=message):
            export_step(run, None, output)
    # Not even root can write there.
    with pytest.raises((InputError, JobError), match="/proc"):
        export_step(run, None, Path("/proc/model"))
    assert (jobs.snapshot(tmp_path), jobs.snapshot(run)) == before


def test_a_run_whose_export_had_another_form_is_reproduced(finished, tmp_path):
    original = RunFolder(shutil.copytree(finished.output, tmp_path / "run"))
    summary = original.read_summary() | {"weights_sha256": "of another merge"}
    original.summary.write_text(json.dumps(summary))

    def run_again(config, _):
        shutil.copytree(finished.output, config.output, dirs_exist_ok=True)

    reproduce(original.root, [], False, run_again)
    path = original.adapter / "adapter_model.safetensors"
    doubled = {name: 2 * each for name, each in load_file(path).items()}
    path.unlink()
    save_file(doubled, path)
    with pytest.raises(JobError, match="not reproduced"):
        reproduce(original.root, [], False, run_again)


def test_an_adapter_is_not_merged_into_a_base_that_has_changed(finished, tmp_path, request):
    export_step(Path(finished.output), None, tmp_path / "before")
    assert (tmp_path / "before/adapter/adapter_model.safetensors").exists()
    path = Path(finished.model.name, "model.safetensors")
    request.addfinalizer(partial(path.write_bytes, path.read_bytes()))
    doubled = {name: 2 * each for name, each in load_file(path).items()}
    path.unlink()
    save_file(doubled, path)
    with pytest.raises(InputError, match="has changed since the adapter was trained on it"):
        export_step(Path(finished.output), None, tmp_path / "after")
