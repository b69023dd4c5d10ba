"""A sweep's file, arrays and table, and the rules of requeueing. None of this starts a rank."""

import json
import re

import pytest

import jobs
from rankshift import InputError, JobError, api
from rankshift.commands import sweep
from rankshift.slurm import requeue
from rankshift.slurm.submit import Submission
from rankshift.storage import attempts, files
from rankshift.storage.run_folder import RunFolder


@pytest.fixture
def call(make_config, tmp_path):
    def call(grid, local=False, **more):
        values = {
            "base": jobs.config_file(make_config()),
            "output": f"{tmp_path}/out",
            "grid": grid,
        }
        (tmp_path / "sweep.yaml").write_text(json.dumps(values | more))
        sweep.run(tmp_path / "sweep.yaml", [], False, api.run_with if local else None)

    return call


def finish(folder, *rewards):
    folder.root.mkdir(parents=True)
    files.write_lines(folder.metrics, ({"reward": r, "step_time": 1} for r in rewards))
    files.write_json(folder.summary, {"steps": len(rewards), "wall_seconds": 7.0})


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"seed": list(range(101)), "steps": list(range(1, 101))}, "makes 10,100 runs"),
        ({"train.learnig_rate": [1]}, "Did you mean train.learning_rate?"),
        ({"seed": [1, 1]}, "seed lists 1 twice"),
        ({"seed": []}, "grid.seed is []"),
        ({"seed": 3}, "valid list"),
        ({"output": ["a"]}, "each run gets its own output"),
        ({"steps": [1, 0]}, "steps=0: steps is 0"),
        ({"data.path": ["/no/such"]}, "cannot read /no/such"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(call, tmp_path, grid, message):
    with pytest.raises(InputError, match=re.escape(message)):
        call(grid, local=True)
    assert not (tmp_path / "out").exists()


def test_each_shape_of_allocation_is_one_array_and_they_share_the_limit(call, monkeypatch):
    sent = []

    def send(self, codes):
        nodes = {config.slurm.nodes for config in self._configs}
        sent.append((nodes, len(codes), self._executor.parameters["array_parallelism"]))
        return ["1_0"]

    monkeypatch.setattr(Submission, "check", lambda _: None)
    monkeypatch.setattr(Submission, "send", send)
    call({"seed": [0, 1, 2], "slurm.nodes": [1, 2]}, max_parallel=4)
    assert sent == [({1}, 3, 2), ({2}, 3, 2)]


def test_a_local_sweep_goes_on_past_a_failure_and_says_so(call, monkeypatch):
    def run(config, *_):
        if config.seed == 0:
            raise JobError("planted")
        finish(RunFolder(config.output), 1.0)

    monkeypatch.setattr(api, "run_with", run)
    with pytest.raises(JobError, match=r"1 of 3 runs did not finish.*/seed=0$"):
        call({"seed": [0, 1, 2]}, local=True)


@pytest.mark.parametrize(
    ("reached", "retried"), [([0], 0), ([5, 5], 1), ([5, 6, 3], 2), ([1, 2, 3, 4, 5], 3)]
)
def test_retries_are_bounded_and_need_a_gain(tmp_path, monkeypatch, reached, retried):
    folder = RunFolder(tmp_path)
    folder.logs.mkdir()
    monkeypatch.setattr(requeue, "now", lambda _, job, event: attempts.note(folder, event, job=job))
    for steps in reached:
        attempts.note_start(folder, workers=1)
        files.write_lines(folder.metrics, [{}] * steps)
        requeue.after_crash(folder, "7", retries=3)
    assert sum(line["event"] == "retried" for line in attempts.read(folder)) == retried


@pytest.mark.parametrize(("state", "events"), [("RUNNING", 3), ("COMPLETING", 2)])
def test_term_requeues_a_job_that_nobody_has_cancelled(tmp_path, monkeypatch, state, events):
    (folder := RunFolder(tmp_path)).logs.mkdir()
    monkeypatch.setattr(requeue.queue, "state", lambda _: state)
    monkeypatch.setattr(requeue.subprocess, "run", lambda *_, **__: None)
    attempts.note_start(folder, workers=1)
    attempts.note(folder, "stopped", signal="SIGTERM", steps=0)
    requeue.after_crash(folder, "7", retries=3)
    assert len(attempts.read(folder)) == events


def test_a_requeued_job_that_fails_before_its_start_is_tried_once_more(tmp_path, monkeypatch):
    folder = RunFolder(tmp_path)
    folder.logs.mkdir()
    monkeypatch.setattr(requeue, "now", lambda _, job, event: attempts.note(folder, event, job=job))
    attempts.note_start(folder, workers=1)
    files.write_lines(folder.metrics, [{}])
    attempts.note(folder, "requeued")
    for _ in range(2):
        requeue.after_crash(folder, "7", retries=3)
    assert [line["event"] for line in attempts.read(folder)] == ["start", "requeued", "retried"]
