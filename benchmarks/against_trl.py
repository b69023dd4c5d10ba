"""The same GSM8K steps in rankshift and in TRL, side by side on two cores.

TRL lives in an environment of its own: env/setup.sh .venv-trl
"""

import argparse
import json
import os
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean, median
from typing import Any

import gsm8k
from measure import peak_memory, run_rankshift

ROOT = Path(__file__).resolve().parent.parent
# rankshift sets these for itself, so TRL gets them too.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "THP_MEM_ALLOC_ENABLE": "1",
}


def workload(data: Path, steps: int) -> dict[str, Any]:
    return {
        "steps": steps,
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "dtype": "float32"},
        "data": {"path": str(data), "prompt_column": "question", "chat": True, "shuffle": False},
        "rewards": [f"{ROOT}/examples/rewards.py:shows_work"],
        "rollout": {"prompts_per_step": 4, "samples_per_prompt": 8, "max_new_tokens": 32, "lag": 0},
        "train": {"learning_rate": 1e-6},
    }


def run_trl(python: str, config: dict[str, Any], processes: int, batch: int) -> dict[str, Any]:
    """One process with two threads, or two with one each."""
    with tempfile.TemporaryDirectory() as scratch:
        path, result = Path(scratch, "config.json"), Path(scratch, "result.json")
        path.write_text(json.dumps(config))
        command = [
            python,
            str(ROOT / "benchmarks/trl_steps.py"),
            *map(str, (path, processes, batch, result)),
        ]
        threads = {"OMP_NUM_THREADS": str(2 // processes), "GLOO_SOCKET_IFNAME": "lo"}
        peak = peak_memory(command, ALLOCATOR | threads)
        return json.loads(result.read_text()) | {"peak_bytes": peak}


def compare(contenders: dict[str, Callable[[], dict[str, Any]]], repeats: int) -> None:
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in contenders}
    for _, name in product(range(repeats), contenders):
        results[name].append(contenders[name]())
        print(f"{name}: {results[name][-1]['wall_seconds']:.1f} s", flush=True)
    walls = {name: median(run["wall_seconds"] for run in runs) for name, runs in results.items()}
    trl_walls = [wall for name, wall in walls.items() if name.startswith("TRL")]
    baseline = min(trl_walls, default=walls["rankshift"])
    print(f"\nmeasured, medians of {repeats}")
    print(f"{'':34}{'wall s':>8}{'speed':>8}{'peak GiB':>10}{'tokens':>8}{'skipped':>9}")
    for name, runs in results.items():
        lines = [line for run in runs for line in run["metrics"]]
        print(
            f"{name:34}{walls[name]:8.1f}{baseline / walls[name]:7.2f}x"
            f"{median(run['peak_bytes'] for run in runs) / 2**30:10.1f}"
            f"{mean(line['completions/mean_length'] for line in lines):8.1f}"
            f"{mean(line['frac_reward_zero_std'] for line in lines):9.0%}"
        )


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help=gsm8k.HELP)
    parser.add_argument("--trl-python", default=str(ROOT / ".venv-trl/bin/python"))
    parser.add_argument(
        "--trl", nargs="*", default=["2x4"], help="PROCESSESxMICRO_BATCH to try; none skips TRL"
    )
    parser.add_argument("--beside", type=Path, help="another checkout of rankshift, to run too")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    config = workload(gsm8k.training_file(args.data, scratch), args.steps)
    contenders = {
        "rankshift": partial(run_rankshift, config),
        "rankshift, reproducible": partial(run_rankshift, config, "reproducible=true"),
    }
    if args.beside:
        env = {"PYTHONPATH": str(args.beside.resolve() / "toolkit")}
        contenders |= {f"{name}, other": partial(run, env=env) for name, run in contenders.items()}
    for setting in args.trl:
        processes, batch = map(int, setting.split("x"))
        contenders[f"TRL {setting}"] = partial(run_trl, args.trl_python, config, processes, batch)
    compare(contenders, args.repeats)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
