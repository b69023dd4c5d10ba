"""The demo as a new user meets it, installed outside the checkout, and the examples that learn."""

import json
import os
import shutil
import subprocess
import sys
from statistics import mean

import pytest

import jobs
import rankshift
import standin
from rankshift.storage.run_folder import RunFolder

pytestmark = pytest.mark.long


class Environment:
    """A new virtual environment. It is several GB, so it goes when its test ends."""

    def __init__(self, folder):
        self.folder = folder
        self.python = folder / "venv/bin/python"
        self.run(sys.executable, "-m", "venv", "venv")

    def run(self, *command, **variables):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        options = {"cwd": self.folder, "env": env | variables, "stdout": subprocess.PIPE}
        done = subprocess.run(command, text=True, **options)
        assert done.returncode == 0, done.stdout
        return done.stdout

    def install(self, *arguments, **variables):
        self.run(self.python, "-m", "pip", "install", "-q", "--no-compile", *arguments, **variables)

    def packages(self):
        return set(self.run(self.python, "-m", "pip", "freeze").splitlines())

    def check_the_demo_learns(self):
        """Returns the versions in its manifest."""
        output = self.run("venv/bin/rankshift", "demo")
        assert output.endswith(f"are in {self.folder}/runs/demo\n")
        config = rankshift.load_config(self.folder / "runs/demo/config.yaml")
        rewards = [line["reward"] for line in jobs.metrics(config)]
        assert rewards[0] < 0.3
        assert mean(rewards[-5:]) > 0.8
        assert jobs.summary(config)["resizes"] > 0
        versions = jobs.read(config, "manifest.json")["versions"]
        print(versions, rewards)
        return versions


@pytest.fixture
def new(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "venv")


def head():
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=jobs.ROOT, text=True).strip()


def test_the_demo_learns_after_a_plain_install_with_no_pins(new):
    new.install(jobs.ROOT)
    assert new.check_the_demo_learns()["rankshift-commit"].removesuffix("-dirty") == head()


def test_beside_a_sites_torch_the_gpu_check_passes_offline_and_the_demo_learns(new):
    new.install("torch==2.11.0", "transformers==5.17.0")
    of_the_site = new.packages()

    make = "make", "-C", jobs.ROOT, f"PYTHON={new.python}", f"WHEELS={new.folder}/wheels"
    print(new.run(*make, "gpu-wheels"))
    assert sum(path.stat().st_size for path in new.folder.glob("wheels/*")) < 25e6
    options = f"OPTIONS=--size tiny --output {new.folder}/check.json"
    new.run(*make, "test-gpu", options, PIP_NO_INDEX="1", **standin.environment(1))
    check = json.loads((new.folder / "check.json").read_text())
    assert check["versions"]["torch"].startswith("2.11.0")
    assert check["training"]["flash"]
    assert new.packages() == of_the_site

    new.install(f"git+{jobs.ROOT.resolve().as_uri()}")
    assert new.packages() > of_the_site
    versions = new.check_the_demo_learns()
    assert (versions["torch"], versions["transformers"]) == ("2.11.0", "5.17.0")
    assert versions["rankshift-commit"] == head()


def test_the_demo_learns_from_a_wheel_at_the_pinned_versions(new):
    new.run(sys.executable, "-m", "build", "--outdir", "dist", jobs.ROOT)
    (wheel,) = new.folder.glob("dist/*.whl")
    new.install(wheel, PIP_CONSTRAINT=str(jobs.ROOT / "env/pins.txt"))
    new.check_the_demo_learns()


def curve_of(example, metric, tmp_path):
    path = f"examples/{example}.yaml"
    status, output = jobs.cli("run", path, f"output={tmp_path}/run", cwd=jobs.ROOT)
    assert status == 0, output
    values = [line[metric] for line in RunFolder(tmp_path / "run").read_metrics()]
    return mean(values[:3]), mean(values[-5:])


def test_the_example_of_a_game_is_learned(tmp_path):
    first, last = curve_of("simon", "reward", tmp_path)
    assert first < 0.3 < 0.8 < last


def test_the_example_of_an_agent_is_learned(tmp_path):
    first, last = curve_of("agent", "reward", tmp_path)
    assert first < 0.3 < 0.7 < last


def test_the_example_of_a_teacher_halves_its_kl(tmp_path):
    first, last = curve_of("distil", "teacher_kl", tmp_path)
    assert last < first / 2
