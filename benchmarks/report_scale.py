"""How long `rankshift report` takes on a long run, and how large its page is.

The run folders are made up, in the real formats: every step's metrics, spans and schedule, and the
first and last steps' samples. The command that reads them is the real one, with its start-up.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import rankshift
from rankshift.demo import demo_config
from rankshift.samples.group import Group
from rankshift.samples.sample import Sample
from rankshift.samples.sequence import TokenSequence
from rankshift.storage import files, sweep_folder, trajectories
from rankshift.storage.run_folder import RunFolder

STEP_S = 120
STEPS_BETWEEN_CHECKPOINTS = 50
SAMPLES_PER_PROMPT = 8
# A rank's step: each span's name, and the share of the step at which it ends.
SPANS = [("generate", 0.3), ("generate", 0.6), ("switch", 0.62), ("train", 0.9), ("update", 1)]


def write_curves(folder: RunFolder, steps: int, ranks: int, seed: int, pace: float) -> None:
    """A run that learns at this pace, and whose answers run into the cap in its last fifth."""
    changes = [f"steps={steps}", f"seed={seed}", f"output={folder.root}", "tracking.warn=true"]
    config = rankshift.load_config(demo_config(), changes)
    folder.logs.mkdir(parents=True)
    folder.rewind(0)
    facts = {"versions": {"rankshift": rankshift.__version__}, "threads": 1}
    facts["sha256"] = {"model": {}, "data": ""}
    facts["hardware"] = {"nodes": ranks // 8, "workers": ranks, "device": "cuda"}
    folder.write_manifest(facts, config)
    rng = np.random.default_rng(seed)
    done = np.arange(steps + 1) / steps
    skill = 0.2 + rng.normal(0.5, 0.03) * (1 - np.exp(-pace * done))
    cut_off = np.clip(5 * (done - 0.8), 0.02, 1)
    curves = {
        "reward": skill,
        "entropy": 1.2 - skill,
        "completions/mean_length": 3000 + 7000 * cut_off,
        "completions/clipped_ratio": 0.9 * cut_off,
        "frac_reward_zero_std": skill / 2,
        "grad_norm": rng.lognormal(-2, 0.5, steps + 1),
        "sampling/sampling_logp_difference/mean": 0.01 + done / 100,
        "loss": rng.normal(0, 0.02, steps + 1),
    }
    curves |= {f"unread/{number}": skill for number in range(30)}
    noisy = {key: each * rng.normal(1, 0.04, steps + 1) for key, each in curves.items()}
    lines = []
    for step in range(steps):
        line = {"step": step, "num_tokens": 2e7 * (step + 1), "step_time": STEP_S}
        lines.append(line | {key: each[step] for key, each in noisy.items()})
    files.write_lines(folder.metrics, lines)
    evaluated = range(0, steps + 1, max(2, steps // 100))
    files.write_lines(folder.evaluations, ({"step": n, "eval_reward": skill[n]} for n in evaluated))
    summary = {"steps": steps, "wall_seconds": STEP_S * steps, "busy_fraction": 1, "resizes": 0}
    files.write_json(folder.summary, summary)


def write_trace(folder: RunFolder, steps: int, ranks: int) -> None:
    rng = np.random.default_rng(0)
    with folder.trace.open("w") as file:
        file.write('{"traceEvents": [')
        comma = ""
        for first in range(0, steps, STEPS_BETWEEN_CHECKPOINTS):
            chunk = range(first, min(steps, first + STEPS_BETWEEN_CHECKPOINTS))
            for rank in range(ranks):
                file.write(comma + ", ".join(spans_of(rank, chunk, rng.uniform(0.6, 1))))
                comma = ", "
        file.write('], "otherData": {}}\n')


def spans_of(rank: int, steps: range, pace: float) -> list[str]:
    spans = []
    for step in steps:
        start = 0.0
        for name, end in SPANS:
            end *= pace if name in ("generate", "switch") else 1
            spans.append(
                f'{{"name": "{name}", "ph": "X", "pid": 0, "tid": {rank}, '
                f'"ts": {int((step + start) * STEP_S * 1e6)}, '
                f'"dur": {int((end - start) * STEP_S * 1e6)}, "args": {{"step": {step}, '
                '"prompt_tokens": 4000, "decode_steps": 9000, "completion_tokens": 160000}}'
            )
            start = end
    return spans


def write_samples(folder: RunFolder, steps: int, groups: int, tokens: int) -> None:
    sequence = TokenSequence.sampled(np.zeros(tokens), np.zeros(tokens))
    text = ("Let me think again. " * tokens)[: 4 * tokens]
    samples = [Sample([sequence], True, text, n % 2) for n in range(SAMPLES_PER_PROMPT)]
    for step in range(steps):
        # The report opens only the first and the last, and looks whether the others are there.
        if 0 < step < steps - 1:
            folder.archive(step).touch()
            continue
        own = [Group(step, n, n, step, sequence.ids[:200], samples, "Why?") for n in range(groups)]
        folder.archive(step).write_bytes(trajectories.encode(own))
    line = {"moves": [], "score_seconds": [0.1234] * groups, "tool_seconds": [0.0] * groups}
    files.write_lines(folder.schedule, ({"step": step} | line for step in range(steps)))


def measure(name: str, folder: Path, *options: str) -> None:
    command = [sys.executable, "-m", "rankshift", "report", str(folder), *options]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - began
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    found = {
        "seconds": seconds,
        "cpu_seconds": after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime,
        "page_mb": (folder / "report.html").stat().st_size / 1e6,
    }
    print(json.dumps({"report": name} | {key: round(each, 2) for key, each in found.items()}))


def main(root: Path, steps: int, ranks: int, groups: int, tokens: int) -> None:
    run = RunFolder(root / "run")
    write_curves(run, steps, ranks, seed=0, pace=4)
    write_trace(run, steps, ranks)
    write_samples(run, steps, groups, tokens)
    measure("run", run.root)
    grid = {"train.learning_rate": [1e-6, 3e-6, 1e-5], "seed": [0, 1, 2]}
    sweep_folder.write(root / "sweep", grid)
    for number, cell in enumerate(sweep_folder.cells(root / "sweep", grid)):
        write_curves(cell.folder, steps, ranks, seed=number, pace=1 + 2 * (number // 3))
    metrics = ["--metric=reward", "--metric=eval_reward"]
    measure("sweep", root / "sweep", *metrics, "--against=steps", "--against=gpu-hours")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--ranks", type=int, default=512)
    parser.add_argument("--groups", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=10_000)
    parser.add_argument("--keep", type=Path, help="A new folder, in which to leave the pages.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(given.keep or Path(scratch), given.steps, given.ranks, given.groups, given.tokens)
