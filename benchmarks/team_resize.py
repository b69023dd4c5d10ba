"""What a ZeRO-3 resize to a team that has met before costs. Needs DeepSpeed."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import measure
import shapes
from rankshift.models.files import locate

STEPS = 8


def resize_s(spans: list[dict]) -> float:
    """The slowest member's load, in the steps whose team is not new."""
    loads = [s["args"] for s in spans if s["name"] == "switch"]
    return median(
        max(each["load_seconds"] for each in loads if each["step"] == step)
        for step in range(2, STEPS)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    settings = (
        *(f"model.name={locate(args.model).folder}", f"steps={STEPS}", "train.backend=deepspeed"),
        "ranks={workers: 2, policy: scripted, script: [1, 2]}",
        "rollout={prompts_per_step: 2, samples_per_prompt: 2}",
    )
    with tempfile.TemporaryDirectory() as scratch:
        config = shapes.write("even", Path(scratch))
        runs = [measure.run_rankshift(config, *settings) for _ in range(args.repeats)]
    seconds = median(resize_s(run["spans"]) for run in runs)
    print(f"measured, medians of {args.repeats}: a resize takes {seconds:.2f} s")


if __name__ == "__main__":
    main()
