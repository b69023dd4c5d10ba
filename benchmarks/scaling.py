"""Simulates a scenario in `first_done` order on more workers, with the prompts scaled alike.

The coordinator is the real one, so the time that it takes is measured.
"""

import argparse
import time
from pathlib import Path

from rankshift.schedule.elastic import Elastic
from rankshift.simulate import forecast
from rankshift.simulate.simulator import Simulation


def run(path: Path, settings: list[str], workers: int) -> tuple[float, list[float]]:
    """The simulated wall time, and the CPU time of each event."""
    simulation, seconds = Simulation(*forecast.load(path, settings), workers, Elastic()), []
    handle = simulation.coordinator.handle

    def timed(*arguments: object) -> object:
        began = time.thread_time()
        orders = handle(*arguments)
        seconds.append(time.thread_time() - began)
        return orders

    simulation.coordinator.handle = timed
    return simulation.run().wall_seconds, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--workers", type=int, default=512)
    args = parser.parse_args()
    settings = ["rollout={order: first_done, lag: 3}", *args.overrides]
    scenario, _ = forecast.load(args.scenario, settings)
    prompts = scenario.rollout.prompts_per_step * args.workers // scenario.workers
    small_s, _ = run(args.scenario, settings, scenario.workers)
    scaled = [*settings, f"rollout.prompts_per_step={prompts}"]
    large_s, events = run(args.scenario, scaled, args.workers)
    print(
        f"simulated: a step takes {small_s / scenario.steps:.1f} s on {scenario.workers} workers, "
        f"and {large_s / small_s - 1:+.1%} on {args.workers}.\n"
        f"measured: an event takes {sum(events) / len(events) * 1e6:.0f} us. At "
        f"{len(events) / large_s:.0f} a second, that is {sum(events) / large_s:.1%} of a core."
    )


if __name__ == "__main__":
    main()
