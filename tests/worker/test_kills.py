"""SIGKILL at random moments, to a rank, the launcher or everything, on random numbers of ranks."""

import json
import os
import random
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import jobs
import leftovers
import rankshift
from rankshift.storage.run_folder import RunFolder
from slurm_cluster import wait_until

pytestmark = pytest.mark.slurm
PROMPTS, SAMPLES = 5, 3
ORDERS = {
    "fixed": ("reproducible=true",),
    "first_done": ("reproducible=replay", "rollout={order: first_done, lag: 2}"),
}


def kill_once(config, rng):
    """Returns whether a checkpoint was being written."""
    process = jobs.start_ranks(rng.choice([1, 2, 2, 3]), [config])
    # From rank 0 taking the folder, or from the first step. Either way, some time later.
    mark = rng.choice(["memory plan", "step ", "step ", "step "])
    assert any(line.startswith(mark) for line in process.stdout)
    every = psutil.Process(process.pid).children(recursive=True)
    ranks = [each for each in every if "ranks.py" in " ".join(each.cmdline()[:2])]
    victims = rng.choice([every, [rng.choice(ranks)], [process]])
    time.sleep(rng.uniform(0, 0.6))
    for victim in victims:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    jobs.finish(process, timeout=90)
    wait_until(lambda: not jobs.processes_of(config), timeout=20)
    return is_in_a_save(config)


def is_in_a_save(config):
    return any(Path(config.output).glob("checkpoints/.step-*.partial"))


@pytest.mark.parametrize("kills", [1, pytest.param(100, marks=pytest.mark.long)])
@pytest.mark.parametrize("order", ORDERS)
def test_no_kill_loses_a_prompt_changes_a_bit_or_leaves_anything(
    make_config, tmp_path, monkeypatch, order, kills
):
    rows = (
        {"prompt": f"row {n}", "flat": n % 7 == 6, "max_new_tokens": 2 if n % 5 else 12}
        for n in range(400 * PROMPTS * kills)
    )
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = *ORDERS[order], "steps=100000", f"data={{path: {data}, shuffle: false}}"
    killed, unbroken = make_config(*settings, "checkpoint.every=1"), make_config(*settings)
    monkeypatch.setenv("RANKSHIFT_TEST_RUN", killed.output)
    rng = random.Random(order)
    with leftovers.none_in_shared_memory():
        in_a_save = sum(kill_once(killed, rng) for _ in range(kills))
        # Chance may spare every save, so one kill comes just before a checkpoint's commit.
        saved = RunFolder(killed.output).saved_steps()
        jobs.finish(jobs.start_ranks(1, [killed], "rankshift.storage.checkpoints.commit=kill"))
    assert (is_in_a_save(killed), RunFolder(killed.output).saved_steps()) == (True, saved)
    print(f"{in_a_save} of {kills} random kills cut a checkpoint short")

    steps = RunFolder(killed.output).saved_steps() + 4
    killed, unbroken = (rankshift.load_config(c, [f"steps={steps}"]) for c in (killed, unbroken))
    if order == "fixed":
        jobs.run_together(2, [killed, unbroken])
        assert jobs.learned(killed) == jobs.learned(unbroken)
    else:
        commands = [["run", jobs.config_file(killed)], ["reproduce", killed.output]]
        status, output = jobs.finish(jobs.start_commands(2, commands))
        assert (status, "the weights are the same bits" in output) == (0, True), output
    assert not is_in_a_save(killed)
    trained = Counter(sample["row"] for sample in jobs.samples(killed))
    assert trained == dict.fromkeys(range(steps * PROMPTS), SAMPLES)


def test_a_job_removes_the_window_that_an_earlier_kill_has_left(make_config):
    old, new = (Path(f"/dev/shm/mpich_shar_tmp{age}{os.getpid()}") for age in ("old", "new"))
    try:
        for path, age_s in ((old, 90), (new, -600)):
            path.touch()
            os.utime(path, (time.time() - age_s,) * 2)
        jobs.run_together(1, [make_config("steps=1")])
        assert (old.exists(), new.exists()) == (False, True)
    finally:
        old.unlink(missing_ok=True)
        new.unlink(missing_ok=True)
