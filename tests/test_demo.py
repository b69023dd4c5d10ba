"""The demo as a new user meets it, installed outside the checkout, and the examples that learn."""

import subprocess
import sys
from statistics import mean

import pytest

import jobs
import rankshift
from rankshift.storage.run_folder import RunFolder

pytestmark = pytest.mark.long


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_demo_learns_while_ranks_change_role(tmp_path, source):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout

    package = f"git+{jobs.ROOT.resolve().as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", jobs.ROOT)
        (package,) = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--quiet", "-c", jobs.ROOT / "env/pins.txt", package)
    assert run("venv/bin/rankshift", "demo").decode().endswith(f"are in {tmp_path}/runs/demo\n")
    config = rankshift.load_config(tmp_path / "runs/demo/config.yaml")
    rewards = [line["reward"] for line in jobs.metrics(config)]
    assert rewards[0] < 0.3
    assert mean(rewards[-5:]) > 0.8
    assert jobs.summary(config)["resizes"] > 0


def curve_of(example, metric, tmp_path):
    path = f"examples/{example}.yaml"
    status, output = jobs.cli("run", path, f"output={tmp_path}/run", cwd=jobs.ROOT)
    assert status == 0, output
    values = [line[metric] for line in RunFolder(tmp_path / "run").read_metrics()]
    return mean(values[:3]), mean(values[-5:])


def test_the_example_of_a_game_is_learned(tmp_path):
    first, last = curve_of("simon", "reward", tmp_path)
    assert first < 0.3 < 0.8 < last


def test_the_example_of_a_teacher_halves_its_kl(tmp_path):
    first, last = curve_of("distil", "teacher_kl", tmp_path)
    assert last < first / 2
