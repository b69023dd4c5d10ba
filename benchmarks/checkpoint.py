"""How long a checkpoint stops training, beside a plain synced write of as many bytes."""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import median

import rankshift
from rankshift.demo import demo_config
from rankshift.storage.run_folder import RunFolder


def plain_write_s(path: Path, size: int) -> float:
    block, began = os.urandom(2**24), time.perf_counter()
    with path.open("wb") as file:
        for start in range(0, size, len(block)):
            file.write(block[: size - start])
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - began
    path.unlink()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", default=".", help="on the file system to measure")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    settings = [
        f"model.name={args.model}",
        f"steps={args.repeats}",
        "rollout={prompts_per_step: 2, samples_per_prompt: 2}",
        "checkpoint={every: 1, keep: 1}",
        "ranks.workers=2",
    ]
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        folder = RunFolder(Path(scratch, "run"))
        rankshift.run(rankshift.load_config(demo_config(), [f"output={folder.root}", *settings]))
        size = sum(path.stat().st_size for path in folder.checkpoints()[-1].iterdir())
        plain_s = median(plain_write_s(Path(scratch, "plain"), size) for _ in range(args.repeats))
        spans = [span for span in folder.read_spans() if span["name"] == "checkpoint"]
    stop_s = median(
        max(span["dur"] for span in spans if span["args"]["step"] == step) / 1e6
        for step in range(args.repeats)
    )
    print(
        f"measured, medians of {args.repeats}: {size / 2**30:.2f} GiB stop the slowest rank for "
        f"{stop_s:.2f} s. A plain write takes {plain_s:.2f} s. The ratio is {stop_s / plain_s:.2f}."
    )


if __name__ == "__main__":
    main()
