"""A cell of four ranks trains on long-tailed answers: its speed, and how long its ranks wait.

Each rank is held to half a core, so that a wait is lost time, as on a GPU. That needs root, and
ZeRO-3 needs .venv-engines/bin/python. The runs share one set of ranks, and take turns.
"""

import argparse
import os
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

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
    config = shapes.write("long_answers", root, longest=2048)
    return config | {
        "steps": STEPS,
        "model": {"name": str(model), "dtype": "float32"},
        "rollout": config["rollout"] | {"lag": 0},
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


def waiting_shares(run: RunFolder) -> tuple[float, float]:
    """How long the ranks wait for each round's busiest one, and how much of their cores idles.

    The second also has the collectives' latency, which the simulator counts as a pass's own cost.
    """
    by_rank = [np.loadtxt(path) for path in run.root.glob("passes.*")]
    cpu_s, wall_s = np.transpose(by_rank)
    waiting = 1 - cpu_s.mean(axis=1).sum() / cpu_s.max(axis=1).sum()
    return waiting, 1 - cpu_s.sum() / (wall_s.sum() * elasticity.CORES / RANKS)


def be_a_rank(plan_path: str) -> None:
    accumulate = Trainer.accumulate

    def timed(trainer: Trainer, *arguments: Any) -> None:
        cpu_s = time.process_time()
        wall_s = time.perf_counter()
        accumulate(trainer, *arguments)
        spent = [time.process_time() - cpu_s, time.perf_counter() - wall_s]
        with Path(trainer._config.output, f"passes.{os.getpid()}").open("a") as file:
            print(*spent, file=file)

    Trainer.accumulate = timed
    elasticity.be_a_rank(plan_path)


def print_results(runs: dict[str, list[RunFolder]]) -> None:
    titles = ["train s", "ratio", "idle", "waiting", "wall s", "waiting", "wall s"]
    print(f"{'':20}{'measured':^45}{'simulated':^18}")
    print(f"{'':20}" + "".join(f"{title:>9}" for title in titles))
    first = None
    for name, folders in runs.items():
        rows = []
        for run in folders:
            waiting, idle = waiting_shares(run)
            simulated = forecast.simulate(*forecast.load(run.root, ()), RANKS, Colocated())
            measured = [training_s(run.read_spans()), idle, waiting]
            wall_s = run.read_summary()["wall_seconds"]
            rows.append([*measured, wall_s, simulated.waiting_share, simulated.wall_seconds])
        seconds, idle, waiting, wall_s, expected, expected_s = np.median(rows, axis=0)
        first = first or seconds
        print(
            f"{name:20}{seconds:9.1f}{seconds / first:9.2f}{idle:9.1%}{waiting:9.1%}{wall_s:9.1f}"
            f"{expected:9.1%}{expected_s:9.1f}"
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
