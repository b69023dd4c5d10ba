"""A cell of four ranks trains on long-tailed answers: its speed, and how long its ranks wait.

Each rank is held to half a core, so that a wait is lost time, as on a GPU. That needs root, and
ZeRO-3 needs .venv-engines/bin/python. The runs share one set of ranks, and take turns.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import elasticity
import rankshift
import shapes
from rankshift.schedule.policies import Colocated
from rankshift.simulate import forecast
from rankshift.storage.run_folder import RunFolder
from rankshift.train.trainer import Trainer

RANKS = 4
STEPS = 3
WAYS = {
    "FSDP2": [],
    "FSDP2, exact sum": ["reproducible=replay"],
    "ZeRO-3": ["train.backend=deepspeed"],
    "ZeRO-3, exact sum": ["train.backend=deepspeed", "reproducible=replay"],
}


def workload(root: Path) -> dict[str, Any]:
    """A model of 3.6M random weights in a large one's proportions. Two answers fill a pass."""
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
    import tiny

    model = tiny.save_model("like_llama", root / "model", max_position_embeddings=4096)
    config = shapes.write("long_answers", root)
    return config | {
        "steps": STEPS,
        "model": {"name": str(model), "dtype": "float32"},
        "rollout": config["rollout"] | {"max_new_tokens": 2048, "lag": 0},
        "scoring": {"processes": 1},
        "train": {"learning_rate": 1e-4, "micro_batch_tokens": 512, "shards": RANKS},
        "ranks": {"threads": 1, "policy": "colocated"},
    }


def training_s(spans: list[dict[str, Any]]) -> float:
    """From each step's first training span to its last one's end."""
    total = 0
    for step in range(STEPS):
        own = [span for span in spans if span["name"] == "train" and span["args"]["step"] == step]
        total += max(span["ts"] + span["dur"] for span in own) - min(span["ts"] for span in own)
    return total / 1e6


def waiting_share(run: RunFolder) -> float:
    """The share of their half cores that the ranks have left unused in their passes."""
    lines = [line for path in run.root.glob("passes.*") for line in path.read_text().splitlines()]
    cpu_s, wall_s = map(sum, zip(*map(json.loads, lines), strict=True))
    return 1 - cpu_s / (wall_s * elasticity.CORES / RANKS)


def be_a_rank(plan_path: str) -> None:
    accumulate = Trainer.accumulate

    def timed(trainer: Trainer, *arguments: Any) -> None:
        cpu_s = time.process_time()
        wall_s = time.perf_counter()
        accumulate(trainer, *arguments)
        spent = [time.process_time() - cpu_s, time.perf_counter() - wall_s]
        with Path(trainer._config.output, f"passes.{os.getpid()}").open("a") as file:
            print(json.dumps(spent), file=file)

    Trainer.accumulate = timed
    elasticity.be_a_rank(plan_path)


def print_results(runs: dict[str, list[RunFolder]]) -> None:
    print(f"{'':20}{'measured':^36}{'simulated':^18}")
    print(
        f"{'':20}{'train s':>9}{'ratio':>9}{'wall s':>9}{'waiting':>9}{'wall s':>9}{'waiting':>9}"
    )
    first = None
    for name, folders in runs.items():
        seconds = median(training_s(run.read_spans()) for run in folders)
        first = first or seconds
        by_wall = sorted(folders, key=lambda run: run.read_summary()["wall_seconds"])
        middle = by_wall[len(by_wall) // 2]
        simulated = forecast.simulate(*forecast.load(middle.root, ()), RANKS, Colocated())
        print(
            f"{name:20}{seconds:9.1f}{seconds / first:9.2f}"
            f"{middle.read_summary()['wall_seconds']:9.1f}{waiting_share(middle):9.1%}"
            f"{simulated.wall_seconds:9.1f}{simulated.waiting_share:9.1%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: elasticity.CORES])
    with tempfile.TemporaryDirectory() as scratch:
        root = (args.keep or Path(scratch, "runs")).resolve()
        root.mkdir(parents=True)
        base = workload(root)
        warm_up = [f"output={root}/warm-up", "steps=1", "rollout.prompts_per_step=1"]
        configs = [rankshift.load_config(base, warm_up)]
        runs: dict[str, list[RunFolder]] = {name: [] for name in WAYS}
        for _, (name, settings) in product(range(args.repeats), WAYS.items()):
            output = root / f"run-{len(configs)}"
            configs.append(rankshift.load_config(base, [f"output={output}", *settings]))
            runs[name].append(RunFolder(output))
        elasticity.run_all(configs, RANKS, root, __file__)
        print_results(runs)


if __name__ == "__main__":
    if "RANKSHIFT_BENCHMARK_PLAN" in os.environ:
        be_a_rank(os.environ["RANKSHIFT_BENCHMARK_PLAN"])
    else:
        main()
