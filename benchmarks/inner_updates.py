"""What four updates a step cost beside one, on two CPU ranks. Only the optimizer may add time."""

import argparse
import os
import tempfile
from itertools import product
from pathlib import Path
from statistics import mean, median

import elasticity
import rankshift
import shapes
from rankshift.storage.run_folder import RunFolder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: elasticity.CORES])
    with tempfile.TemporaryDirectory() as scratch:
        base = shapes.write("steady", root := Path(scratch))
        configs = [rankshift.load_config(base, ["steps=1"])] + [
            rankshift.load_config(
                base,
                [
                    f"output={root}/{updates}-{n}",
                    f"train.updates_per_step={updates}",
                    "steps=4",
                    "rollout.prompts_per_step=32",
                ],
            )
            for n, updates in product(range(args.repeats), (1, 4))
        ]
        elasticity.run_all(configs, 2, root)
        runs = {u: [RunFolder(root / f"{u}-{n}") for n in range(args.repeats)] for u in (1, 4)}
        one_s, four_s = (median(r.read_summary()["wall_seconds"] for r in runs[u]) for u in runs)
        spans = (span for run in runs[1] for span in run.read_spans())
        update_s = mean(span["dur"] / 1e6 for span in spans if span["name"] == "update")
    allowed_s = one_s + 4 * 3 * update_s
    print(f"measured, medians of {args.repeats}: 4 steps take {one_s:.1f} s with one update each,")
    print(f"and {four_s:.1f} s with four. An update takes {update_s:.2f} s.")
    print(f"That is {four_s / allowed_s:.2f}x of the first plus the added updates.")


if __name__ == "__main__":
    main()
