"""Simulates the useful share of a week with failures, from the costs of a small real run.

Each failure is of the dearest kind: a node falls silent, and is found by the time-outs.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import rankshift
from rankshift.config.job import CheckpointConfig, RanksConfig
from rankshift.demo import demo_config
from rankshift.schedule.elastic import Elastic
from rankshift.simulate import forecast
from rankshift.slurm.restart import PROBE_S
from rankshift.storage import attempts
from rankshift.storage.checkpoints import Checkpoint
from rankshift.storage.run_folder import RunFolder

SCENARIO = Path(__file__).parents[1] / "examples/scenarios/long_tail.yaml"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEEK_S, GPUS_PER_NODE, STATE_BYTES = 7 * 24 * 3600, 4, 12


def measure_a_node(folder: RunFolder) -> tuple[float, float]:
    """The seconds from a launch to the first rollout of a resume, and the bytes saved a second."""
    small = "rollout={prompts_per_step: 2, samples_per_prompt: 2}", "ranks.workers=2"
    for steps in (1, 2):
        settings = f"output={folder.root}", f"model.name={MODEL}", f"steps={steps}", *small
        launched = time.time()
        rankshift.run(rankshift.load_config(demo_config(), settings))
    size = sum(path.stat().st_size for path in folder.checkpoint(2).iterdir())
    save_s = Checkpoint(folder.checkpoint(2)).facts["save_seconds"]
    return attempts.last_start(folder)["working"] - launched, size / save_s


def step_and_fill_s(path: Path, workers: int) -> tuple[float, float]:
    """A step of the first phase, and what a start loses until its first groups end."""
    scenario, _ = forecast.load(path, [])
    prompts = scenario.rollout.prompts_per_step * workers // scenario.workers
    sizes = (
        f"rollout.prompts_per_step={prompts}",
        f"phases=[{scenario.phases[0].model_dump_json()}]",
    )
    short_s, long_s = (
        forecast.simulate(
            *forecast.load(path, [*sizes, f"steps={n}"]), workers, Elastic()
        ).wall_seconds
        for n in (8, 16)
    )
    return (long_s - short_s) / 8, 2 * short_s - long_s


def useful_share(step_s: float, save_s: float, restart_s: float, between_s: float) -> float:
    """A save begins at a step's end, counts once it is whole, and may hold up the next update."""
    rng, every_s = random.Random(0), 60 * CheckpointConfig().every_minutes
    held_s, kept_steps = 0.0, 0
    while held_s < WEEK_S:
        held_s += (life_s := rng.expovariate(1 / between_s))
        now, steps, saved = restart_s, 0, 0
        saved_at = now
        while (now := max(now + step_s, saved_at)) < life_s:
            steps += 1
            if now - saved_at >= every_s and (saved_at := now + save_s) < life_s:
                saved = steps
        kept_steps += saved
    return kept_steps * step_s / held_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenario", type=Path, default=SCENARIO)
    parser.add_argument("--nodes", type=int, default=64)
    parser.add_argument("--billions", type=float, default=8, help="of parameters")
    parser.add_argument("--hours", type=float, default=2, help="between failures, on average")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        start_s, bytes_per_s = measure_a_node(RunFolder(Path(scratch, "run")))
    step_s, fill_s = step_and_fill_s(args.scenario, args.nodes * GPUS_PER_NODE)
    save_s = args.billions * 1e9 * STATE_BYTES / args.nodes / bytes_per_s
    found_s = RanksConfig().silence_seconds + PROBE_S
    print(
        f"measured: a resume starts in {start_s:.0f} s; a node saves {bytes_per_s / 1e9:.2f} GB/s"
    )
    print(f"simulated: a step takes {step_s:.0f} s, a save {save_s:.0f} s, filling {fill_s:.0f} s")
    for more_s in (0, 60, 180):
        # Reading is taken to be as slow as writing.
        restart_s = found_s + start_s + more_s + save_s + fill_s
        share = useful_share(step_s, save_s, restart_s, 3600 * args.hours)
        print(f"simulated: {share:.1%} is useful, if the engines take {more_s} s more to start")


if __name__ == "__main__":
    main()
