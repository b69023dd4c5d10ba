"""The demo as a new user meets it: installed into a new environment, outside the checkout."""

import subprocess
import sys
from statistics import mean

import pytest

import jobs
import rankshift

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
