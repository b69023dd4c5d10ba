"""Holds the estimates of `rankshift plan` against the times that others have published.

It is arithmetic and simulation, and takes a few seconds. docs/planning.md has the sources.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import rankshift
from published_models import save_config
from rankshift.commands.plan import make_plan
from rankshift.config.gpus import Gpu, find_gpu
from rankshift.models.shape import Shape
from rankshift.schedule.messages import GroupId
from rankshift.simulate.batch import Batch, Row
from rankshift.simulate.estimate import Estimate
from rankshift.simulate.load import USUAL_SPREAD, Load
from rankshift.simulate.scenario import Costs
from rankshift.train.batching import count_pairs
from rankshift.train.setup import TrainingSetup

A100 = find_gpu("a100")
H100 = find_gpu("h100")
H200 = find_gpu("h200")
SLOW_H100 = H100.model_copy(update={"memory_gb_per_s": 2400})

# The model, the GPU, their number, a sequence's tokens, whether whole layers are recomputed, and
# the tokens a second on each GPU.
TRAINING = [
    ("Llama-3.1-8B", SLOW_H100, 8, 8192, False, 5762),
    ("Llama-3.1-8B, compiled", SLOW_H100, 8, 8192, False, 6667),
    ("Llama-3.1-8B", SLOW_H100, 128, 8192, False, 5605),
    ("Llama-3.1-8B, compiled", SLOW_H100, 128, 8192, False, 6514),
    ("Qwen3-4B", H100, 8, 16384, True, 6215),
    ("Qwen3-4B", H100, 8, 65536, True, 3621),
    ("Qwen3-30B-A3B", H200, 8, 16384, True, 4379),
]
# The model, the requests, the tokens in and out, the spread of their lengths, and the seconds by
# GPU. The short requests are chats, and the long ones are made up, with one length.
VLLM = [
    ("Qwen3-14B", 1000, 217_393, 201_648, USUAL_SPREAD, {"h100": 63.5, "a100": 106.8}),
    ("Qwen3-14B", 500, 1_997_942, 99_803, 0, {"h100": 227.6, "a100": 407.1}),
    ("Qwen3-14B", 100, 3_200_000, 9_855, 0, {"h100": 386.8}),
    ("Qwen3-32B", 1000, 217_393, 201_422, USUAL_SPREAD, {"h100": 178.0, "a100": 241.9}),
]
# The defaults of vLLM's server.
MAX_SEQUENCES = {"h100": 1024, "a100": 256}
GPU_SHARE = 0.9
# The model, the H100s, the prompts, the samples of each, a prompt's tokens, the mean answer, its
# limit, the tensor parallelism, and the seconds to generate and to train.
STEPS = [
    ("Llama-3.1-8B", 8, 64, 32, 127, 795, 4096, 1, 58, 28),
    ("Llama-3.1-70B", 64, 64, 32, 127, 398, 4096, 4, 84, 28),
    ("Qwen3-30B-A3B", 64, 64, 32, 102, 3251, 4096, 4, 78, 50),
    ("Qwen2.5-7B", 8, 1024, 5, 93, 232, 1024, 1, 33, 29),
]


class Figure(NamedTuple):
    name: str
    published: float
    predicted: float
    allowed: float

    @property
    def error(self) -> float:
        return self.predicted / self.published - 1


def training(scratch: Path) -> Iterator[Figure]:
    for model, gpu, gpus, tokens, recomputes, published in TRAINING:
        estimate = Estimate(Shape.read(save_config(model, scratch)), gpu)
        costs = estimate.training(TrainingSetup(gpus, recomputes), ranks_per_node=8)
        seconds = costs["train_pass"] + costs["train_completion_token"] * tokens
        seconds += costs["train_pair"] * count_pairs(0, [tokens])
        name = f"training {model}, {gpus} GPUs, {tokens:,} tokens: tokens/s"
        yield Figure(name, published, tokens / seconds, 0.25)


def vllm(scratch: Path) -> Iterator[Figure]:
    for model, requests, tokens_in, tokens_out, spread, by_gpu in VLLM:
        shape = Shape.read(save_config(model, scratch))
        load = Load(round(tokens_in / requests), tokens_out / requests, spread, limit=1024)
        lengths = load.lengths(np.random.default_rng(0), requests, 1, requests)[:, 0].tolist()
        for gpu, published in by_gpu.items():
            seconds = serve(shape, find_gpu(gpu), MAX_SEQUENCES[gpu], load.prompt_tokens, lengths)
            yield Figure(f"vLLM {model}, {requests} requests, {gpu}: s", published, seconds, 0.25)


def serve(shape: Shape, gpu: Gpu, most_rows: int, prompt: int, lengths: list[int]) -> float:
    """Time the simulator's engine on requests that all arrive at once."""
    estimate = Estimate(shape, gpu)
    free_bytes = GPU_SHARE * gpu.memory_gib * 2**30 - estimate.model_bytes
    others = {"train_prompt_token": 0, "train_completion_token": 0, "update": 0, "switch": 0}
    costs = Costs(**estimate.generating(1, prompt), **others)
    batch = Batch(costs, estimate.cache_tokens(free_bytes, 1, most_rows))
    rows = [Row(GroupId(0, 0), 0, prompt, prompt + length, prompt) for length in lengths]
    seconds = 0.0
    while rows or batch:
        while rows and len(batch) < most_rows:
            batch.waiting.append(rows.pop())
        seconds += batch.admit()
        steps = batch.steps_to_next_change()
        seconds += batch.seconds_for(steps)
        batch.decode(steps)
    return seconds


def whole_steps(scratch: Path) -> Iterator[Figure]:
    for model, gpus, prompts, samples, prompt, answer, limit, engine, *published in STEPS:
        rollout = {"engine": "vllm", "tensor_parallel": engine, "lag": 0, "max_new_tokens": limit}
        values = {
            "output": scratch / "run",
            "steps": 100,
            "model": {"name": save_config(model, scratch)},
            "data": {"path": "unread.jsonl"},
            "rollout": rollout | {"prompts_per_step": prompts, "samples_per_prompt": samples},
            "slurm": {"gpus_per_node": 8},
        }
        plan = make_plan(rankshift.load_config(values), "h100", answer, prompt, nodes=[gpus // 8])
        (layout,) = (each for each in plan.layouts if each.policy == "colocated")
        shares = {"generate": 1 - layout.training_share, "train": layout.training_share}
        for (phase, share), seconds in zip(shares.items(), published, strict=True):
            yield Figure(f"a step of {model}, {phase}: s", seconds, share * layout.step_s, 0.4)


def figures(scratch: Path) -> list[Figure]:
    return [*training(scratch), *vllm(scratch), *whole_steps(scratch)]


def main() -> None:
    print(f"{'':68}{'published':>10}{'plan':>8}{'error':>7}")
    with tempfile.TemporaryDirectory() as scratch:
        for each in figures(Path(scratch)):
            miss = "  a miss" if abs(each.error) > each.allowed else ""
            print(
                f"{each.name:68}{each.published:10g}{each.predicted:8.0f}{each.error:+7.0%}{miss}"
            )


if __name__ == "__main__":
    main()
