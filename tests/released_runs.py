"""`released_runs.py COMMIT FOLDER` installs a release, and makes tiny runs with it there.

It needs the repository's history. The installation is removed at the end, as an upgrade would.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

FIRST, LATEST = "9b717df", "ba1960e"
KINDS = {FIRST: ("plain", "tools", "lora"), LATEST: ("first-done", "teacher", "experts", "lora")}
"""Between them they have every stored format. Each is made twice: whole, and stopped."""
ROOT = Path(__file__).resolve().parent.parent
STEPS = 5
SECRET = "s3cr3t-of-an-old-run"


def is_known(commit):
    return not subprocess.run(["git", "cat-file", "-e", commit], cwd=ROOT).returncode


def unpack(commit, folder):
    """Returns the variables under which Python imports that commit's rankshift."""
    folder.mkdir(parents=True)
    archive = subprocess.check_output(["git", "archive", f"{commit}:toolkit"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}


def write_configs(commit, folder):
    import tiny

    def model(name):
        return str(tiny.save_model(name, folder / f"model-{name}"))

    rollout = {"prompts_per_step": 3, "samples_per_prompt": 3, "max_new_tokens": 8}
    base = {
        "steps": STEPS,
        "reproducible": True,
        "model": {"name": model("llama")},
        "data": {"path": str(tiny.save_prompts(folder / "prompts.jsonl"))},
        "rewards": [f"{shutil.copy(tiny.REWARDS, folder)}:stops_the_job"],
        "scoring": {"processes": 1},
        "rollout": rollout,
        "train": {"learning_rate": 1e-3},
    }
    kinds = {
        "plain": {},
        "tools": {
            "model": {"name": model("tools")},
            "tools": {"functions": f"{tiny.TOOLS}:add", "processes": 2},
            "rollout": rollout | {"max_new_tokens": 240},
            "eval": {"path": base["data"]["path"], "every": 2, "max_prompts": 2},
        },
        "lora": {"lora": {"rank": 4, "alpha": 8}, "train": {"learning_rate": 1e-2, "kl_coef": 0.5}},
        "first-done": {
            "reproducible": "replay",
            "rollout": rollout | {"order": "first_done"},
            # A setting that has no effect, and one that the manifest shows.
            "ranks": {"trainers": 1},
            "slurm": {"env": {"HF_TOKEN": SECRET}},
        },
        "teacher": {"train": {"learning_rate": 1e-3, "teacher": model("wide_untied")}},
        "experts": {
            "model": {"name": model("Qwen3-MoE")},
            "train": {"learning_rate": 1e-3, "replay_routing": True},
        },
    }
    configs = {name + end: kinds[name] for name in KINDS[commit] for end in ("", "-stopped")}
    parent = str(folder / "lora")
    configs["branch"] = kinds["lora"] | {"steps": STEPS + 1, "checkpoint": {"start_from": parent}}
    configs["base"] = {"steps": 1}
    for name, more in configs.items():
        values = base | more | {"output": str(folder / name)}
        (folder / f"{name}.yaml").write_text(json.dumps(values))
    sweep = {"base": str(folder / "base.yaml"), "output": str(folder / "sweep")}
    (folder / "sweep.yaml").write_text(json.dumps(sweep | {"grid": {"seed": [0, 1]}}))


def as_the_release(commit, folder):
    import rankshift
    from rankshift import cli

    assert Path(rankshift.__file__).is_relative_to(folder)
    for name in KINDS[commit]:
        rankshift.run(folder / f"{name}.yaml")
        os.environ["RANKSHIFT_TEST_STOP"] = "2"
        with suppress(rankshift.JobError):
            rankshift.run(folder / f"{name}-stopped.yaml")
        del os.environ["RANKSHIFT_TEST_STOP"]
    if commit == LATEST:
        # At its second start it records its parent's folder, in the place of the checkpoint.
        for steps in (STEPS + 1, STEPS + 2):
            rankshift.run(rankshift.load_config(folder / "branch.yaml", [f"steps={steps}"]))
    cli.app(["sweep", "--local", str(folder / "sweep.yaml")], standalone_mode=False)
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


def main(commit, folder):
    from rankshift.launch.local import ONE_HOST
    from rankshift.launch.mpi_library import local_launcher

    variables = unpack(commit, folder / "release")
    write_configs(commit, folder)
    command = [*local_launcher(), "-n", "1", sys.executable, __file__, commit, folder, "inside"]
    subprocess.run(command, env=os.environ | ONE_HOST | variables, check=True)
    shutil.rmtree(folder / "release")


if __name__ == "__main__":
    (as_the_release if sys.argv[3:] else main)(sys.argv[1], Path(sys.argv[2]).resolve())
