"""The memory plan's host total beside the peak that real runs reach, on two CPU ranks."""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

import gsm8k
from against_trl import workload
from measure import peak_memory

MODELS = ("EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help=gsm8k.HELP)
    parser.add_argument("overrides", nargs="*", help="such as rollout.engine=vllm")
    args = parser.parse_args()
    print(f"{'measured, GiB':40}{'plan':>6}{'peak':>6}{'error':>7}")
    for model in MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            data = gsm8k.training_file(args.data, Path(scratch))
            path = Path(scratch, "config.yaml")
            path.write_text(json.dumps(workload(data, steps=2)))
            settings = [f"output={scratch}/run", f"model.name={model}", "data.chat=false"]
            command = [sys.executable, "-m", "rankshift", "run", str(path), "ranks.workers=2"]
            peak = peak_memory([*command, *settings, *args.overrides], every_s=1) / 2**30
            log = Path(scratch, "run/logs/run.log").read_text()
        plan = float(re.search(r"host, each node: ([\d.]+)", log)[1])
        print(f"{model:40}{plan:6.1f}{peak:6.1f}{plan / peak - 1:+7.0%}", flush=True)


if __name__ == "__main__":
    main()
