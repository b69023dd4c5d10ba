"""`released_runs.py FOLDER` installs the released rankshift, and makes tiny runs with it there.

It needs the repository's history. With SLURM_CONF at a test cluster, it also leaves a job held in
the queue. The installation is removed at the end, as an upgrade would.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

RELEASE = "9b717df"
ROOT = Path(__file__).resolve().parent.parent
STEPS = 6


def write_configs(folder):
    import tiny

    base = {
        "steps": STEPS,
        "reproducible": True,
        "model": {"name": str(tiny.save_model("tools", folder / "model"))},
        "data": {"path": str(tiny.save_prompts(folder / "prompts.jsonl"))},
        "rewards": [f"{shutil.copy(tiny.REWARDS, folder)}:stops_the_job"],
        "scoring": {"processes": 1},
        "rollout": {"prompts_per_step": 3, "samples_per_prompt": 3, "max_new_tokens": 8},
        "train": {"learning_rate": 1e-3},
    }
    tools = {
        "tools": {"functions": f"{tiny.TOOLS}:add", "max_turns": 3, "processes": 2},
        "rollout": base["rollout"] | {"max_new_tokens": 80},
        "eval": {"path": base["data"]["path"], "every": 2, "max_prompts": 2},
    }
    lora = {"lora": {"rank": 4}, "train": {"learning_rate": 1e-2, "kl_coef": 0.5}}
    kinds = {"plain": {}, "tools": tools, "lora": lora}
    kinds |= {f"{name}-stopped": more for name, more in kinds.items()}
    kinds["queued"] = {"slurm": {"gpus_per_node": 0, "sbatch_options": ["--hold"]}}
    for name, more in kinds.items():
        values = base | more | {"output": str(folder / name)}
        (folder / f"{name}.yaml").write_text(json.dumps(values))
    sweep = {"base": str(folder / "plain.yaml"), "output": str(folder / "sweep")}
    (folder / "sweep.yaml").write_text(json.dumps(sweep | {"grid": {"seed": [0, 1]}}))


def as_the_release(folder):
    import rankshift
    from rankshift import cli, sweep

    assert Path(rankshift.__file__).is_relative_to(folder)
    for name in ("plain", "tools", "lora"):
        rankshift.run(folder / f"{name}.yaml")
        os.environ["RANKSHIFT_TEST_STOP"] = "3"
        with suppress(rankshift.JobError):
            rankshift.run(folder / f"{name}-stopped.yaml")
        del os.environ["RANKSHIFT_TEST_STOP"]
    sweep.run(folder / "sweep.yaml", [], local=True, wait=False)
    if os.environ.get("SLURM_CONF", os.devnull) != os.devnull:
        rankshift.submit(folder / "queued.yaml")
    (folder / "interface.json").write_text(json.dumps(interface(rankshift, cli)))


def interface(package, cli):
    """Its public names, its commands' flags, and each config key with its default."""
    import typer

    commands = typer.main.get_command(cli.app).commands
    flags = [f"{name} {o}" for name, c in commands.items() for p in c.params for o in p.opts]
    least = {"output": "/a", "steps": 1, "model": {"name": "a"}, "data": {"path": "/a"}}
    config = package.load_config(least | {"rewards": "gsm8k"})
    keys = [f"{key}={config.get(key)!r}" for key in package.config.dotted_keys()]
    return [*package.__all__, *flags, *keys]


def main(folder):
    from rankshift.launch.local import ONE_HOST
    from rankshift.launch.mpi_library import local_launcher

    folder.mkdir(parents=True, exist_ok=True)
    (release := folder / "release").mkdir()
    archive = subprocess.check_output(["git", "archive", f"{RELEASE}:toolkit"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
    write_configs(folder)
    path = os.pathsep.join([str(release), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [*local_launcher(), "-n", "1", sys.executable, __file__, folder, "as the release"]
    subprocess.run(command, env=os.environ | ONE_HOST | {"PYTHONPATH": path}, check=True)
    shutil.rmtree(release)


if __name__ == "__main__":
    (as_the_release if sys.argv[2:] else main)(Path(sys.argv[1]).resolve())
