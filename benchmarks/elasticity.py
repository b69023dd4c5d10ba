"""Runs scheduling workloads under each policy, and in `first_done` order, on two cores.

All runs share one set of ranks, after a warm-up, and take turns. Speeds are over the first row of
a workload. The last column is what the simulator predicts from its median `elastic` run.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import median

import cpu_quota
import rankshift
import shapes
from rankshift.launch.local import ONE_HOST
from rankshift.launch.mpi_library import local_launcher
from rankshift.report.activity import Activity
from rankshift.schedule.elastic import Elastic
from rankshift.simulate import forecast
from rankshift.storage.run_folder import RunFolder

CORES = 2


def policies(workers: int, only: list[str] | None = None) -> dict[str, list[str]]:
    splits = {
        f"static, trainers={n}": ["ranks.policy=static", f"ranks.trainers={n}"]
        for n in range(1, workers)
    }
    every = splits | {name: [f"ranks.policy={name}"] for name in ("colocated", "elastic")}
    every["first_done"] = ["rollout.order=first_done"]
    return {name: each for name, each in every.items() if not only or name.split(",")[0] in only}


def folder_of(root: Path, workload: str, policy: str, repeat: int) -> Path:
    return root / f"{workload}-{policy.replace(', trainers=', '')}-{repeat}"


def run_all(
    configs: list[rankshift.Config], workers: int, root: Path, script: str = __file__
) -> None:
    with ExitStack() as stack, (root / "log").open("w") as log:
        quotas = (
            stack.enter_context(cpu_quota.quotas(workers, CORES / workers))
            if workers > CORES
            else []
        )
        plan = {
            "configs": [config.model_dump() for config in configs],
            "quotas": list(map(str, quotas)),
        }
        (root / "plan.json").write_text(json.dumps(plan))
        command = [*local_launcher(), "-n", str(workers), sys.executable, script]
        env = (
            os.environ
            | ONE_HOST
            | {"RANKSHIFT_BENCHMARK_PLAN": str(root / "plan.json"), "CUDA_VISIBLE_DEVICES": ""}
        )
        if subprocess.run(command, env=env, stdout=log, stderr=log).returncode:
            sys.exit((root / "log").read_text()[-3000:])


def be_a_rank(plan_path: str) -> None:
    from mpi4py import MPI

    plan, rank = json.loads(Path(plan_path).read_text()), MPI.COMM_WORLD.rank
    if plan["quotas"]:
        cpu_quota.enter(Path(plan["quotas"][rank]))
    for config in plan["configs"]:
        rankshift.run(config)
        if rank == 0:
            for bulky in ("checkpoints", "model"):
                shutil.rmtree(Path(config["output"], bulky))


def print_results(
    root: Path, workloads: list[str], workers: int, repeats: int, names: Iterable[str]
) -> None:
    print(f"measured, medians of {repeats}, {workers} ranks on {CORES} cores")
    print(f"{'':35}{'wall s':>7}{'speed':>12}{'busy':>6}{'switching':>10}{'simulated':>10}")
    for workload in workloads:
        runs = {
            policy: [RunFolder(folder_of(root, workload, policy, n)) for n in range(repeats)]
            for policy in names
        }
        walls = {p: median(run.read_summary()["wall_seconds"] for run in runs[p]) for p in runs}
        first = next(iter(walls.values()))
        by_wall = sorted(runs["elastic"], key=lambda run: run.read_summary()["wall_seconds"])
        scenario = forecast.load(by_wall[len(by_wall) // 2].root, ())
        predicted = forecast.compare_policies(*scenario, workers)
        scenario = forecast.load(by_wall[len(by_wall) // 2].root, ["rollout.order=first_done"])
        predicted["first_done"] = forecast.simulate(*scenario, workers, Elastic())
        for policy, wall in walls.items():
            busy = median(run.read_summary()["busy_fraction"] for run in runs[policy])
            switching = median(
                Activity(run.read_spans()).shares()["switch"] for run in runs[policy]
            )
            print(
                f"{workload:15}{policy:20}{wall:7.1f}{first / wall:11.2f}x{busy:6.0%}"
                f"{switching:10.2%}{predicted[policy].wall_seconds / wall - 1:+10.0%}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = ", ".join(shapes.SIX | shapes.OTHERS)
    parser.add_argument(
        "workloads", nargs="*", default=list(shapes.SIX), help=f"config files, or of: {known}"
    )
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--only", nargs="+", help="of static, colocated and first_done")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs")
    args = parser.parse_args()
    chosen = policies(args.workers, args.only and [*args.only, "elastic"])
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    with tempfile.TemporaryDirectory() as scratch:
        root = (args.keep or Path(scratch, "runs")).resolve()
        root.mkdir(parents=True)
        bases = {
            Path(name).stem: name if Path(name).is_file() else shapes.write(name, root)
            for name in args.workloads
        }
        warm_up = [f"output={root}/warm-up", "steps=2"]
        configs = [rankshift.load_config(next(iter(bases.values())), warm_up)]
        for repeat, name, (policy, settings) in product(range(args.repeats), bases, chosen.items()):
            output = f"output={folder_of(root, name, policy, repeat)}"
            configs.append(rankshift.load_config(bases[name], [output, *settings]))
        run_all(configs, args.workers, root)
        print_results(root, list(bases), args.workers, args.repeats, chosen)


if __name__ == "__main__":
    be_a_rank(
        os.environ["RANKSHIFT_BENCHMARK_PLAN"]
    ) if "RANKSHIFT_BENCHMARK_PLAN" in os.environ else main()
