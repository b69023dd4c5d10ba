"""Plans the GSM8K example on this machine's cores, then runs it, and compares a step's time.

The plan sees no run. It has the rates that it measures, and the answers' limit as their mean.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gsm8k
import rankshift
from measure import run_rankshift

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples/gsm8k.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help=gsm8k.HELP)
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = gsm8k.training_file(args.data, Path(scratch))
        overrides = [f"data.path={data}", f"steps={args.steps}", "ranks.workers=2", "slurm.nodes=1"]
        config = rankshift.load_config(EXAMPLE, overrides)
        lengths = ["--answer-tokens", str(config.rollout.max_new_tokens)]
        command = [sys.executable, "-m", "rankshift", "plan", EXAMPLE, "--nodes=1", "--json"]
        lines = subprocess.check_output([*command, *lengths, *overrides], text=True).splitlines()
        planned = json.loads(lines[0])
        print(f"planned:  {planned['step_seconds']:.1f} s a step, from {planned['rests_on']}")
        run = run_rankshift(config.model_dump())
    step_s = run["wall_seconds"] / args.steps
    print(f"measured: {step_s:.1f} s a step")
    print(f"the plan's error: {planned['step_seconds'] / step_s - 1:+.0%}")


if __name__ == "__main__":
    main()
