"""Synthetic loads for scheduling, as phases that both real runs and the simulator can use."""

import json
import random
import time
import zlib
from pathlib import Path
from typing import Any

_TRAINING = {"prompt_tokens": 750, "completion_tokens": 2}
_GENERATING = {"prompt_tokens": 40, "completion_tokens": 64, "spread": 0.25, "informative": 0.0625}
_MIDDLING = {"prompt_tokens": 80, "completion_tokens": 24}

SIX: dict[str, list[dict[str, Any]]] = {
    "steady": [_MIDDLING | {"informative": 0.5}],
    "rollout_heavy": [{"prompt_tokens": 40, "completion_tokens": 48, "informative": 0.125}],
    "train_heavy": [_TRAINING],
    "long_tail": [
        {"prompt_tokens": 60, "completion_tokens": 20, "spread": 0.9, "informative": 0.5}
    ],
    "slow_reward": [_MIDDLING | {"score_seconds": 2.0, "slow_share": 0.125}],
    "drift": [_TRAINING, _GENERATING],
}
_SHORT = {"prompt_tokens": 40, "completion_tokens": 6, "spread": 0.9, "informative": 0.5}
OTHERS = {
    "even": [_MIDDLING],
    "heavy_tail": [_SHORT | {"score_seconds": 4.0, "slow_share": 0.125}],
    "long_answers": [{"prompt_tokens": 10, "completion_tokens": 200, "spread": 0.77}],
    "reversed_drift": [_GENERATING, _TRAINING],
    "swings": [_TRAINING, _GENERATING] * 2,
}
STEPS = 16

# Each is one token, also after a space.
_WORDS = "the a of and to in is it that for on with as was at by from one two three many day"


def write(name: str, folder: Path, longest: int = 256) -> dict[str, Any]:
    """Write a shape's prompts, and return the config that trains pythia-14m on them."""
    # Not at the top, because reward helpers import this file.
    from rankshift.config import RolloutConfig
    from rankshift.simulate.scenario import Phase, draw_steps

    rollout = {"prompts_per_step": 8, "samples_per_prompt": 8, "ignore_eos": True, "lag": 1}
    rollout["max_new_tokens"] = longest
    phases = [Phase(**phase) for phase in (SIX | OTHERS)[name]]
    rng, path = random.Random(name), folder / f"{name}.jsonl"
    rows = [
        {
            "prompt": " ".join(rng.choices(_WORDS.split(), k=group.prompt_tokens)),
            "max_new_tokens": group.lengths[0],
            "informative": group.informative,
            "score_seconds": group.score_seconds,
        }
        for groups in draw_steps(phases, STEPS, RolloutConfig(**rollout))
        for group in groups
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "output": str(folder / name),
        "steps": STEPS,
        "model": {"name": "EleutherAI/pythia-14m", "dtype": "float32"},
        "data": {"path": str(path), "shuffle": False},
        "rewards": [f"{__file__}:as_the_row_says"],
        "rollout": rollout,
        "scoring": {"processes": 8},
        "train": {"learning_rate": 1e-4},
        "ranks": {"threads": 1},
    }


def as_the_row_says(
    completion_ids: list[list[int]], informative: list[bool], score_seconds: list[float]
) -> list[float]:
    time.sleep(score_seconds[0])
    return [informative[0] * zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]
