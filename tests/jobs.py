"""Starts real jobs, and reads their folders as docs/run-folder.md describes them."""

import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from rankshift.launch.mpi_library import local_launcher
from rankshift.storage.archives import read_samples
from rankshift.storage.run_folder import RunFolder

TESTS = Path(__file__).parent
ROOT = TESTS.parent
RANKSHIFT = str(Path(sys.executable).with_name("rankshift"))


def config_file(config):
    """Saves a config beside its run folder."""
    descriptor, path = tempfile.mkstemp(".yaml", dir=Path(config.output).parent)
    with os.fdopen(descriptor, "w") as file:
        file.write(config.model_dump_json())
    return path


def start(*command, env=None, **options):
    return subprocess.Popen(
        [str(word) for word in command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | (env or {}),
        **options,
    )


def finish(process, timeout=300):
    """The exit status and everything printed."""
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
        process.kill()
        raise
    return process.returncode, output


def cli(*arguments, **options):
    return finish(start(RANKSHIFT, *arguments, **options))


def start_python(workers, *arguments, env=None):
    return start(*local_launcher(), "-n", workers, sys.executable, *arguments, env=env)


def start_commands(workers, commands):
    """Runs `rankshift` commands one after another on the same ranks.

    A rank's two streams share a pipe. From two, mpiexec mixes them, even within a long line.
    """
    code = (
        "import json, os, sys; os.dup2(1, 2); from rankshift.cli import app\n"
        "for words in json.loads(sys.argv[1]): app(words, standalone_mode=False)"
    )
    return start_python(workers, "-c", code, json.dumps(commands, default=str))


def start_ranks(workers, configs, fault="none"):
    script = Path(__file__).with_name("ranks.py")
    return start_python(workers, script, fault, *map(config_file, configs))


def run_together(workers, configs, timeout=300):
    status, output = finish(start_ranks(workers, configs), timeout)
    assert status == 0, output
    return output


def run_on_gpus(workers, configs, env, timeout=400):
    """As `run_together`. Returns what `watched.py` saw, for each config and rank."""
    paths = list(map(config_file, configs))
    script = Path(__file__).with_name("watched.py")
    status, output = finish(start_python(workers, script, *paths, env=env), timeout)
    assert status == 0, output
    return [
        [json.loads(Path(f"{path}.{rank}").read_text()) for rank in range(workers)]
        for path in paths
    ]


def processes_of(config):
    """Every live process whose command or environment names this run's private folder."""
    mark, found = str(Path(config.output).parent), []
    for process in psutil.process_iter(["cmdline", "environ", "status"]):
        words = [*(process.info["cmdline"] or ()), *(process.info["environ"] or {}).values()]
        if process.info["status"] != psutil.STATUS_ZOMBIE and any(mark in w for w in words):
            found.append(process)
    return found


def read(config, name):
    return json.loads(Path(config.output, name).read_text())


def summary(config):
    return read(config, "summary.json")


def metrics(config):
    return list(map(json.loads, Path(config.output, "metrics.jsonl").read_text().splitlines()))


def check_script(config, script):
    """Each step had the script's trainers, or at least one for each group that could teach."""
    for line, trainers in zip(metrics(config), script, strict=False):
        groups = round(config.rollout.prompts_per_step * (1 - line["frac_reward_zero_std"]))
        assert min(trainers, groups) <= line["trainers"] <= trainers


def learned(config):
    """What no schedule may change in a reproducible run."""
    # Without their names, since some runs have the same reward under another.
    lines = [[*(line | {"trainers": None, "step_time": None}).values()] for line in metrics(config)]
    unnamed = [sample | {"rewards": [*sample["rewards"].values()]} for sample in samples(config)]
    return summary(config)["weights_sha256"], lines, unnamed


def samples(config, kind="step"):
    return list(read_samples(RunFolder(config.output).archives(kind)))


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def checkpoint(config, step):
    return Path(config.output, "checkpoints", f"step-{step:06d}")


def saved(config, step, kind):
    """A checkpoint's `master`, `exp_avg` or `exp_avg_sq`, by parameter name."""
    folder = checkpoint(config, step)
    index = json.loads((folder / "checkpoint.json").read_text())
    tensors = {n: t for shard in folder.glob("*.safetensors") for n, t in load_file(shard).items()}
    count = sum(name.startswith(f"{kind}/") for name in tensors)
    flat = torch.cat([tensors[f"{kind}/{number}"] for number in range(count)])
    return {
        name: flat[offset : offset + math.prod(shape)].view(shape)
        for name, offset, shape in index["parameters"]
    }


def applied_gradient(config, step):
    """The clipped gradient that AdamW was given, from its first moment before and after."""
    after = saved(config, step + 1, "exp_avg")
    before = saved(config, step, "exp_avg") if step else dict.fromkeys(after, 0)
    return {name: (after[name] - 0.9 * before[name]) / 0.1 for name in after}
