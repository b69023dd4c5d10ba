"""A run with a checkpoint at every step, which takes half a step to write, beside one with none.

A trial finds the number of prompts that makes a step that long. The writing needs a core, as a GPU
node has to spare, so by default one rank runs on two.
"""

import argparse
import math
import tempfile
from itertools import product
from pathlib import Path
from statistics import median

import rankshift
import shapes
from rankshift.storage.checkpoints import Checkpoint
from rankshift.storage.run_folder import RunFolder

WAYS = {"none": "{every: 1000, every_minutes: null}", "each": "{every: 1}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="on the file system to measure")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        base = shapes.write("even", Path(scratch).resolve())

        def run(name: str, way: str, prompts: int, steps: int) -> tuple[float, float]:
            """The seconds of a step, and of a save beside it."""
            folder = RunFolder(Path(scratch, name))
            sizes = f"rollout.prompts_per_step={prompts}", f"ranks.workers={args.workers}"
            settings = f"output={folder.root}", f"checkpoint={WAYS[way]}", f"steps={steps}"
            summary = rankshift.run(rankshift.load_config(base, [*settings, *sizes]))
            save_s = Checkpoint(folder.checkpoints()[0]).facts["save_seconds"]
            return summary["wall_seconds"] / steps, save_s

        step_s, save_s = run("trial", "each", 4, 8)
        prompts, found = math.ceil(4 * 2 * save_s / step_s), {way: [] for way in WAYS}
        for repeat, way in product(range(args.repeats), WAYS):
            found[way].append(run(f"{way}-{repeat}", way, prompts, 32))
    (plain_s, _), (step_s, save_s) = (map(median, zip(*found[way], strict=True)) for way in WAYS)
    print(
        f"measured, medians of {args.repeats}, {prompts} prompts: a step takes {plain_s:.3f} s, "
        f"and {step_s:.3f} s beside a save of {save_s:.2f} s. That is {step_s / plain_s:.3f}x."
    )


if __name__ == "__main__":
    main()
