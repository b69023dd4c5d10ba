"""The two promises: what was written against the release, or stored by it, goes on working."""

import json
import pkgutil
import subprocess

import pytest

import jobs
import rankshift
import released_runs
import slurm_cluster
from rankshift import cli
from rankshift.report.page import write_report
from rankshift.simulate import forecast
from rankshift.slurm import status, submit
from rankshift.storage.run_folder import RunFolder

pytestmark = pytest.mark.slurm
KINDS = ("plain", "tools", "lora")


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """Gives the config of each run that the release has made, once today's code has gone on."""
    known = subprocess.run(["git", "cat-file", "-e", released_runs.RELEASE], cwd=jobs.ROOT)
    if known.returncode:
        pytest.skip("this checkout lacks the release's commit")
    folder = tmp_path_factory.mktemp("released")
    with slurm_cluster.running():
        released_runs.main(folder)

        def config(name):
            return rankshift.load_config(folder / f"{name}.yaml")

        for kind in KINDS:
            assert 0 < status.of_run(folder / f"{kind}-stopped").saved_step < released_runs.STEPS
        job = RunFolder(folder / "queued").read_job_id()
        assert status.of_run(folder / "queued").state == "queued"
        slurm_cluster.ask("scontrol", "release", job)
        commands = [["run", folder / f"{kind}-stopped.yaml"] for kind in KINDS]
        commands += [["reproduce", folder / kind] for kind in KINDS]
        commands += [["sweep", "--local", folder / "sweep.yaml", "grid={seed: [0, 1, 2]}"]]
        code, output = jobs.finish(jobs.start_commands(1, commands))
        assert code == 0, output
        submit.wait(config("queued"), job, print)
    config.folder, config.output = folder, output
    return config


def as_released(config):
    notes = dict.fromkeys(("prompt", "rewards", "turns"))
    return [sample | notes for sample in jobs.samples(config)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_finished_run_is_reproduced_to_the_bit(old, kind):
    original = old(kind)
    again = rankshift.load_config(original, [f"output={original.output}-reproduced"])
    assert jobs.summary(again)["weights_sha256"] == jobs.summary(original)["weights_sha256"]
    assert as_released(again) == as_released(original)


@pytest.mark.parametrize("name", [*(f"{kind}-stopped" for kind in KINDS), "queued"])
def test_a_stopped_or_queued_run_ends_on_the_bits_of_the_releases_unbroken_one(old, name):
    unbroken = old("plain" if name == "queued" else name.removesuffix("-stopped"))
    assert jobs.summary(old(name))["weights_sha256"] == jobs.summary(unbroken)["weights_sha256"]
    assert as_released(old(name)) == as_released(unbroken)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_is_reported_simulated_and_left_as_it_is(old, kind, tmp_path):
    folder = RunFolder(old(kind).output)
    before = jobs.snapshot(folder.root)
    assert rankshift.run(folder.config) == folder.read_summary()
    write_report([folder, RunFolder(f"{folder.root}-stopped")], tmp_path / "report.html")
    assert "Not finished" not in (tmp_path / "report.html").read_text()
    assert forecast.compare_policies(*forecast.load(folder.root, []), 2)["elastic"].wall_seconds > 0
    assert ("tool_mask" in jobs.samples(old(kind))[0]) == (kind == "tools")
    assert jobs.snapshot(folder.root) == before


def test_a_sweep_keeps_its_runs_and_grows(old):
    assert "3 runs: 2 finished, 0 under way, 1 to start" in old.output
    assert "3 of 3" in jobs.cli("report", old.folder / "sweep")[1]


def test_every_name_flag_key_and_default_of_the_release_stays(old):
    released = json.loads((old.folder / "interface.json").read_text())
    assert set(released) - set(released_runs.interface(rankshift, cli)) == set()
    assert {"submit --wait", "rollout.lag=1", "load_config"} < set(released)


@pytest.mark.parametrize(
    "name",
    [
        "slurm.submit:_task",
        "api:run_as_task",
        "rollout.frozen:Source",
        "slurm.requeue:after_crash",
        "demo:repeats_word",
    ],
)
def test_what_queued_jobs_and_stored_configs_point_at_stays_importable(name):
    assert callable(pkgutil.resolve_name(f"rankshift.{name}"))
