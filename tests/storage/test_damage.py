"""A run folder that has lost something, checkpoints by the clock, and ranks that are slow."""

import json
import os
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import jobs
import rankshift
from rankshift.storage.run_folder import RunFolder
from rankshift.worker.slow_ranks import slow_ranks

SLOW_DISK = """
import sys, time, rankshift
from rankshift.storage import checkpoints

save = checkpoints.save_file
checkpoints.save_file = lambda *arguments: time.sleep(1) or save(*arguments)
for config in sys.argv[1:]:
    rankshift.run(config)
"""
FULL_DISK = """
import sys, rankshift
from rankshift.processes import libc
from rankshift.storage import attempts, checkpoints, files

def fill(*_):
    with open("/dev/full", "wb", buffering=0) as file:
        file.write(b"0")

for config in sys.argv[2:]:
    rankshift.run(config)
# As torch's own exit handlers do, by chance, when a second thread is still computing.
libc.on_exit(libc.abort, None)
commit, files.commit = files.commit, fill
try:
    rankshift.run(sys.argv[1])
except rankshift.JobError as error:
    print("at the start:", error, flush=True)
files.commit, checkpoints.save_file = commit, fill
rankshift.run(sys.argv[1])
"""


@pytest.fixture(scope="module")
def story(make_config):
    """Runs on a slow disk, where the next step's work goes on while a checkpoint is written.

    A second job mends two damaged copies of one of them, and then starts a run on a full disk.
    """
    by_the_clock = "checkpoint={every_minutes: 1.0e-9, keep: 9}"
    runs = {
        "whole": make_config("reproducible=true", "checkpoint.every_minutes=null"),
        "each step": make_config("reproducible=true", "checkpoint={every: 1, keep: 9}"),
        "timed": make_config("reproducible=true", by_the_clock, "slurm.warning_seconds=1"),
    }
    files = map(jobs.config_file, runs.values())
    slow_job = jobs.start_python(2, "-c", SLOW_DISK, *files, env={"SLURM_JOB_ID": "1"})
    status, slow_output = jobs.finish(slow_job)
    assert status == 0, slow_output

    for name in ("logs", "model"):
        runs[name] = rankshift.load_config(runs["whole"], [f"output={make_config().output}"])
        shutil.copytree(runs["each step"].output, runs[name].output)
    cut = RunFolder(runs["logs"].output)
    cut.summary.unlink()
    for step in (3, 4):
        shutil.rmtree(cut.checkpoint(step))
    os.truncate(cut.trace, 500)
    lines = cut.metrics.read_bytes().splitlines(keepends=True)
    cut.metrics.write_bytes(b"".join(lines[:2]) + bytes(700) + lines[3])
    os.truncate(Path(runs["model"].output, "model/model.safetensors"), 1000)

    full = make_config("checkpoint.every=1")
    files = map(jobs.config_file, [full, runs["logs"], runs["model"]])
    status, output = jobs.finish(jobs.start_python(1, "-c", FULL_DISK, *files))
    assert "at the start:" in output, output
    return SimpleNamespace(
        runs=runs, slow_output=slow_output, full=full, status=status, output=output
    )


@pytest.mark.parametrize("name", ["each step", "timed", "logs", "model"])
def test_neither_saving_nor_damage_changes_what_is_learned(story, name):
    runs = story.runs
    assert jobs.learned(runs[name]) == jobs.learned(runs["whole"])
    whole, own = (Path(runs[n].output, "model/model.safetensors") for n in ("whole", name))
    assert own.read_bytes() == whole.read_bytes()


def test_the_clock_asks_for_a_checkpoint_but_not_for_more_than_a_slow_disk_can_take(story):
    saved = {name: RunFolder(config.output).checkpoints() for name, config in story.runs.items()}
    assert [path.name for path in saved["whole"]] == ["step-000004"]
    assert saved["timed"][0].name == "step-000001"
    assert len(saved["timed"]) < 4


def test_a_save_that_outlasts_the_warning_is_named_once(story):
    assert story.slow_output.count("Raise slurm.warning_seconds to") == 1


def test_a_full_disk_gets_one_true_message_at_the_start_and_in_a_background_save(story):
    config = story.full
    output = story.output
    start, save = (line for line in output.splitlines() if "No space left on device" in line)
    assert start.startswith(f"at the start: cannot write {config.output}/logs/attempts.jsonl")
    assert save.startswith(f"rank 0 failed: cannot write {config.output}/checkpoints/")
    assert (story.status, "Traceback" in output, "signaled" in output) == (1, False, False), output
    folder = RunFolder(config.output)
    folder.failure.write_text("")
    assert folder.describe_failure("it ended").endswith("is above, and could not be saved.")


def test_damaged_logs_get_a_warning(story):
    assert "The timeline so far is lost" in story.output
    assert "metrics.jsonl is damaged" in story.output


def test_the_clocks_checkpoints_push_out_no_other(tmp_path):
    folder = RunFolder(tmp_path)
    for step in (10, 20, 25, 30, 33, 36):
        folder.checkpoint(step).mkdir(parents=True)
        if step % 10:
            (folder.checkpoint(step) / "timed").touch()
    folder.prune_checkpoints(keep=2, keep_every=None)
    assert folder.checkpoints() == list(map(folder.checkpoint, (20, 30, 36)))


@pytest.fixture
def copy(story, tmp_path):
    return RunFolder(shutil.copytree(story.runs["whole"].output, tmp_path / "run"))


def test_lost_samples_are_named(copy):
    copy.archive(2).unlink()
    for command in ("samples", "report", "simulate"):
        _, printed = jobs.cli(command, copy.root)
        assert ("step-000002.h5" in printed, "Traceback" in printed) == (True, False), printed


@pytest.mark.parametrize("command", ["status", "reproduce"])
def test_a_key_that_the_manifest_has_lost_is_named(copy, command):
    manifest = json.loads(copy.manifest.read_text())
    del manifest["hardware"]["device"]
    copy.manifest.write_text(json.dumps(manifest))
    message = f"error: {copy.manifest} has lost its hardware.device. Restore it.\n"
    assert jobs.cli(command, copy.root) == (2, message)


@pytest.mark.parametrize(("factor", "named"), [(1, []), (1.5, []), (3, [2])])
def test_a_rank_is_slow_for_its_pace_and_not_for_having_more_work(factor, named):
    rng, events = random.Random(0), []
    for rank in [0, 1, 2, 3] * 20:
        tokens = rng.randint(100, 300) * (5 if rank == 1 else 1)
        micros = 1000 * tokens * rng.uniform(0.8, 1.2) * (factor if rank == 2 else 1)
        work = {"completion_tokens": tokens}
        events.append({"name": "train", "tid": rank, "dur": micros, "args": work})
    assert list(slow_ranks(events)) == named
