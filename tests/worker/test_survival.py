"""Signals, kills, damage and restarts change nothing that a reproducible run learns."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from transformers import get_scheduler

import jobs
import rankshift
import reference
from rankshift.algorithm.learning_rate import learning_rate
from rankshift.storage.run_folder import RunFolder

pytestmark = pytest.mark.slurm
DECAYING = "train={warmup_steps: 3, decay: cosine, decay_until: 12}"
SETTINGS = ("reproducible=true", "steps=12", DECAYING, "rollout.max_new_tokens=4")
SIGNALS = {
    "USR2 to one, mid-rollout": ["rollout", [1], ["SIGUSR2"]],
    "USR2 to all, mid-update": ["update", [0, 1], ["SIGUSR2"]],
    "USR2 and TERM to one, mid-update": ["update", [1], ["SIGUSR2", "SIGTERM"]],
    "USR2 and TERM to all, mid-rollout": ["rollout", [0, 1], ["SIGUSR2", "SIGTERM"]],
}


def until(steps, config, *overrides):
    return rankshift.load_config(config, [f"steps={steps}", *overrides])


def start(workers, plan):
    """`plan` has each config with its mishap."""
    path = Path(tempfile.mkdtemp(dir=Path(plan[0][0].output).parent), "plan")
    path.write_text(json.dumps([(config.model_dump(), mishap) for config, mishap in plan]))
    return path, jobs.start_python(workers, jobs.TESTS / "mishaps.py", path)


def run(workers, plan):
    path, process = start(workers, plan)
    status, output = jobs.finish(process)
    return status, output, json.loads(Path(f"{path}.out").read_text())


@pytest.fixture(scope="module")
def story(make_config):
    """Two ranks meet the mishaps. Then three ranks, and one, carry on."""
    names = ["unbroken", *SIGNALS, "restarted", "cut short", "littered", "full disk"]
    runs = {name: make_config(*SETTINGS, "checkpoint.keep=1", model="prime") for name in names}
    runs["cut short"] = until(12, runs["cut short"], "checkpoint={every: 2, keep: 2}")
    first = [
        *(
            (until(12, runs[n], "ranks.policy=colocated"), ["signals", *s])
            for n, s in SIGNALS.items()
        ),
        *((until(steps, runs["restarted"]), None) for steps in (5, 8, 9, 10, 11)),
        (until(4, runs["cut short"]), None),
        (until(5, runs["littered"]), None),
        (until(2, runs["full disk"]), None),
        (until(4, runs["full disk"]), ["full_disk"]),
    ]
    status, output, endings = run(2, first)
    story = {"runs": runs, "endings": endings, "full disk": (status, output)}

    newest = RunFolder(runs["cut short"].output).checkpoint(4)
    shutil.copytree(newest, newest.with_name(".step-000006.partial"))
    os.truncate(newest / "rank-00001.safetensors", 1000)
    littered = RunFolder(runs["littered"].output)
    littered.archive(5).touch()
    littered.archive(6).write_bytes(littered.archive(0).read_bytes()[:2000])
    with littered.archive(4).open("rb"), littered.archive(6).open("rb"):
        second = [(runs[name], None) for name in (*list(SIGNALS)[:2], "cut short")]
        status, story["output"], _ = run(3, [*second, (runs["littered"], ["no_locks"])])
    assert status == 0, story["output"]
    status, output, _ = run(1, [(config, None) for config in runs.values()])
    assert status == 0, output
    return story


@pytest.mark.parametrize("name", [*SIGNALS, "restarted", "cut short", "littered", "full disk"])
def test_the_run_ends_with_the_bits_moments_and_rates_of_an_unbroken_one(story, name):
    runs = story["runs"]
    assert jobs.learned(runs[name]) == jobs.learned(runs["unbroken"])
    for kind in ("exp_avg", "exp_avg_sq"):
        moments = [jobs.saved(runs[each], 12, kind) for each in (name, "unbroken")]
        torch.testing.assert_close(*moments, rtol=0, atol=0)


def test_that_model_has_a_prime_number_of_parameters(story):
    count = reference.load_model(story["runs"]["unbroken"].model.name).num_parameters()
    assert all(count % divisor for divisor in range(2, 1000))


@pytest.mark.parametrize(("number", "name"), list(enumerate(SIGNALS)))
def test_a_signal_gives_one_whole_checkpoint_and_only_a_lone_warning_requeues(story, number, name):
    found, is_warning = story["endings"][number], "TERM" not in name
    (saved,) = found["saved"]
    steps = int(saved.removeprefix("step-"))
    assert 2 <= steps < 12
    assert found["ending"].startswith(
        f"by SIG{'USR2' if is_warning else 'TERM'}, with {steps} steps"
    )
    assert found["requeues"] == is_warning


def test_only_the_newest_checkpoint_remains_across_steps_9_and_10(story):
    kept = [found["saved"] for found in story["endings"][4:9]]
    assert kept == [[f"step-{steps:06d}"] for steps in (5, 8, 9, 10, 11)]


def test_a_checkpoint_that_is_cut_short_gets_a_warning_and_the_one_before_is_used(story):
    assert story["output"].count("Trying the checkpoint before it") == 1
    assert "resuming after 2 steps" in RunFolder(story["runs"]["cut short"].output).log.read_text()
    assert not list(Path(story["runs"]["cut short"].output).rglob("*.partial"))


def test_a_full_disk_is_named_and_the_older_checkpoint_loads(story):
    (status, output), folder = story["full disk"], RunFolder(story["runs"]["full disk"].output)
    assert status != 0
    assert f"cannot write {folder.root}/checkpoints/.step-000004.partial/rank-" in output
    assert "No space left" in output
    assert folder.log.read_text().count("resuming after 2 steps") == 2


@pytest.mark.parametrize("decay", ["none", "linear", "cosine"])
def test_the_rates_are_those_of_transformers(make_config, decay):
    config = make_config("steps=12", f"train={{warmup_steps: 3, decay: {decay}}}")
    optimizer = torch.optim.SGD([torch.zeros(1)], config.train.learning_rate)
    schedule = get_scheduler(decay.replace("none", "constant_with_warmup"), optimizer, 3, 12)
    for step in range(12):
        assert learning_rate(config, step) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step(), schedule.step()


def test_a_warm_up_ratio_and_a_least_rate_are_those_of_transformers(make_config):
    config = make_config(
        "steps=25", "train={warmup_ratio: 0.1, decay: cosine, min_rate_ratio: 0.1}"
    )
    optimizer, least = torch.optim.SGD([torch.zeros(1)], 1e-3), {"min_lr_rate": 0.1}
    schedule = get_scheduler("cosine_with_min_lr", optimizer, 3, 25, least)
    for step in range(25):
        assert learning_rate(config, step) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step(), schedule.step()


def test_the_update_uses_the_rate_that_is_logged(story):
    config = story["runs"]["unbroken"]
    rates = [line["learning_rate"] for line in jobs.metrics(config)]
    assert rates == [learning_rate(config, step) for step in range(12)]
    final = dict(reference.replay(config, jobs.samples(config), rates)[1][-1].named_parameters())
    assert reference.distance(jobs.saved(config, 12, "master"), final) < 1e-3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["train.warmup_steps=5"], "holds a run with train.warmup_steps=3"),
        (["steps=20", "train.decay_until=auto"], "Set train.decay_until=12"),
    ],
)
def test_a_resume_that_would_change_the_rates_is_refused(story, changes, message):
    with pytest.raises(rankshift.InputError, match=message):
        rankshift.run(rankshift.load_config(story["runs"]["unbroken"], changes))
