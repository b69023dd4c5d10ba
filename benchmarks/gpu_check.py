"""`make test-gpu`: the GPU tests, a job of three ranks that resizes, and the speed benchmarks.

The tests include vLLM and DeepSpeed where those are installed.

It needs no network, and writes one JSON file. The exit status says whether everything ran and the
tests passed. A missed speed target only shows in the figures.
"""

import argparse
import gc
import importlib.metadata
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from xml.etree import ElementTree

import torch
import transformers

import rankshift
from gpu_speed import SIZES, Bench

ROOT = Path(__file__).resolve().parent.parent
SCRIPT = [1, 3, 2, 1]
ABSENT = "not installed"


def tests(scratch: Path) -> dict[str, str]:
    """Each test's outcome."""
    gpus = {"RANKSHIFT_TEST_GPUS": os.environ.get("CUDA_VISIBLE_DEVICES", "all")}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "tests/device/test_gpu.py",
        f"--junitxml={scratch}/x",
    ]
    subprocess.run(command, cwd=ROOT, env=os.environ | gpus | {"CUDA_VISIBLE_DEVICES": ""})
    cases = ElementTree.parse(scratch / "x").iter("testcase")
    return {case.attrib["name"]: outcome(case) for case in cases}


def outcome(case: ElementTree.Element) -> str:
    if not len(case):
        return "passed"
    is_absent = case[0].tag == "skipped" and ABSENT in case[0].get("message", "")
    return ABSENT if is_absent else case[0].tag


def versions() -> dict[str, str]:
    found = {library.__name__: library.__version__ for library in (rankshift, torch, transformers)}
    for engine in ("vllm", "deepspeed"):
        copies = importlib.metadata.distributions(name=engine)
        found[engine] = next((each.version for each in copies), ABSENT)
    return found


def job(scratch: Path) -> dict[str, Any]:
    """Through `rankshift.run`, as a user with these GPUs would start it."""
    sys.path.insert(0, str(ROOT / "tests"))
    import tiny

    per_gpu = math.ceil(3 / torch.cuda.device_count())
    config = {
        "output": scratch / "run",
        "steps": len(SCRIPT),
        "model": {"name": tiny.save_model("qwen3", scratch / "small")},
        "data": {"path": tiny.save_prompts(scratch / "prompts.jsonl")},
        "rewards": f"{tiny.REWARDS}:checksum",
        "rollout": {"prompts_per_step": 6, "samples_per_prompt": 4, "max_new_tokens": 24},
        "ranks": {"workers": 3, "per_gpu": per_gpu, "policy": "scripted", "script": SCRIPT},
    }
    summary = rankshift.run(config)
    lines = (scratch / "run/metrics.jsonl").read_text().splitlines()
    events = json.loads((scratch / "run/trace.json").read_text())["traceEvents"]
    return {
        "ranks_per_gpu": per_gpu,
        "trainers": [json.loads(line)["trainers"] for line in lines],
        "resizes": summary["resizes"],
        "switch_seconds": median(e["dur"] / 1e6 for e in events if e["name"] == "switch"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="Qwen3-1.7B")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.json"))
    args = parser.parse_args()
    if not torch.cuda.device_count():
        sys.exit("error: torch sees no GPU here. Without one, run `make test-standin`.")
    transformers.logging.disable_progress_bar()
    os.environ.update(HF_HUB_OFFLINE="1", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    threads, began, has_failed = torch.get_num_threads(), time.perf_counter(), False
    found: dict[str, Any] = {
        "device": torch.cuda.get_device_name(),
        "gpus": torch.cuda.device_count(),
        "threads": threads,
        "versions": versions(),
        "size": args.size,
    }
    with tempfile.TemporaryDirectory() as scratch:
        size = SIZES[args.size]
        bench = Bench(size, size.save(Path(scratch, "model")))
        parts = [partial(tests, Path(scratch)), partial(job, Path(scratch))]
        parts += [bench.training, bench.host_activations]
        for part in (*parts, bench.update, bench.switch, bench.decoding):
            name = getattr(part, "func", part).__name__
            gc.collect()
            torch.cuda.empty_cache()
            torch.set_num_threads(threads)
            # Time on a GPU is scarce, so one failure must not hide the other results.
            try:
                found[name] = part()
            except Exception:
                found[name], has_failed = {"error": traceback.format_exc()}, True
            found["seconds"] = time.perf_counter() - began
            args.output.write_text(json.dumps(found, indent=2) + "\n")
            print(f"{name}: {json.dumps(found[name])}", flush=True)
    print(f"wrote {args.output}")
    sys.exit(has_failed or set(found["tests"].values()) - {ABSENT} != {"passed"})


if __name__ == "__main__":
    main()
