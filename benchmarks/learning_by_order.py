"""The demo's reward by steps, in `fixed` order at lag 1 and in `first_done` order at lag 3."""

import argparse
import tempfile
from itertools import product
from pathlib import Path
from statistics import mean

import elasticity
import rankshift
from rankshift.demo import demo_config
from rankshift.storage.run_folder import RunFolder

WAYS = {"fixed": "rollout.lag=1", "first_done": "rollout={order: first_done, lag: 3}"}
SEEDS, WINDOW = range(3), 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for the first_done runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        configs = [
            rankshift.load_config(
                demo_config(),
                [f"output={scratch}/{way}-{seed}", f"seed={seed}", WAYS[way]]
                + args.overrides * (way == "first_done"),
            )
            for way, seed in product(WAYS, SEEDS)
        ]
        elasticity.run_all(configs, 2, Path(scratch))
        print(f"measured: the mean reward of {len(SEEDS)} seeds, by {WINDOW} steps")
        for way in WAYS:
            runs = [RunFolder(f"{scratch}/{way}-{seed}").read_metrics() for seed in SEEDS]
            parts = (slice(at, at + WINDOW) for at in range(0, len(runs[0]), WINDOW))
            curve = (mean(line["reward"] for run in runs for line in run[part]) for part in parts)
            print(f"{way:12}", *(f"{value:.2f}" for value in curve))


if __name__ == "__main__":
    main()
