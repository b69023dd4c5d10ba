"""One pass over some GSM8K rows in rankshift and in TRL's SFTTrainer with packing, on two cores."""

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from itertools import islice, product
from pathlib import Path
from statistics import median
from typing import Any

import gsm8k
from against_trl import ALLOCATOR
from measure import peak_memory, run_rankshift


def workload(source: Path, scratch: Path, steps: int, rows_per_step: int) -> dict[str, Any]:
    data = scratch / "rows.jsonl"
    with source.open() as lines, data.open("w") as file:
        for row in map(json.loads, islice(lines, steps * rows_per_step)):
            prompt = [{"role": "user", "content": row["question"]}]
            completion = [{"role": "assistant", "content": row["answer"]}]
            print(json.dumps({"prompt": prompt, "completion": completion}), file=file)
    return {
        "steps": steps,
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "dtype": "float32"},
        "data": {"path": str(data)},
        "rollout": {"prompts_per_step": rows_per_step},
        "train": {"loss": "sft", "learning_rate": 2e-5},
    }


def run_ours(config: dict[str, Any]) -> dict[str, Any]:
    run = run_rankshift(config)
    return run | {"tokens": run["metrics"][-1]["num_tokens"]}


def run_trl(config: dict[str, Any], processes: int, length: int) -> dict[str, Any]:
    """One process with two threads, or two with one each."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "config.json")
        result = Path(scratch, "result.json")
        path.write_text(json.dumps(config))
        script = Path(__file__).with_name("trl_supervised.py")
        command = [sys.executable, *map(str, (script, path, processes, length, result))]
        threads = {"OMP_NUM_THREADS": str(2 // processes), "GLOO_SOCKET_IFNAME": "lo"}
        peak = peak_memory(command, ALLOCATOR | threads)
        return json.loads(result.read_text()) | {"peak_bytes": peak}


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help=gsm8k.HELP)
    parser.add_argument(
        "--trl", nargs="*", default=["2x1024", "2x512"], help="PROCESSESxMAX_LENGTH to try"
    )
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--rows-per-step", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    source = gsm8k.training_file(args.data, scratch)
    config = workload(source, scratch, args.steps, args.rows_per_step)
    contenders = {"rankshift": partial(run_ours, config)}
    for setting in args.trl:
        contenders[f"TRL {setting}"] = partial(run_trl, config, *map(int, setting.split("x")))
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in contenders}
    for _, name in product(range(args.repeats), contenders):
        results[name].append(contenders[name]())
        print(f"{name}: {results[name][-1]['wall_seconds']:.1f} s", flush=True)

    # TRL repeats a pack where its processes would get unequally many, so each has its own tokens.
    rates = {
        name: median(run["tokens"] / run["wall_seconds"] for run in runs)
        for name, runs in results.items()
    }
    of_trl = [rate for name, rate in rates.items() if name.startswith("TRL")]
    best = max(of_trl, default=rates["rankshift"])
    print(f"\nmeasured, medians of {args.repeats}")
    print(f"{'':14}{'updates':>8}{'tokens':>8}{'tokens/s':>10}{'speed':>8}{'peak GiB':>10}")
    for name, runs in results.items():
        print(
            f"{name:14}{runs[0]['steps']:8}{runs[0]['tokens']:8.0f}{rates[name]:10.1f}"
            f"{rates[name] / best:7.2f}x{median(run['peak_bytes'] for run in runs) / 2**30:10.1f}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
