"""The demo's task: "The word is X. Again, the word is" should be followed by X."""

import re
from pathlib import Path
from typing import Any


def demo_config() -> dict[str, Any]:
    """Return the config of `rankshift demo`, as a mapping."""
    return {
        "output": "runs/demo",
        "steps": 30,
        "model": {"name": "EleutherAI/pythia-14m", "dtype": "float32"},
        "data": {"path": Path(__file__).with_name("prompts.jsonl")},
        "rewards": ["rankshift.demo:repeats_word"],
        "rollout": {"prompts_per_step": 8, "samples_per_prompt": 8, "max_new_tokens": 2},
        "train": {"learning_rate": 2e-5},
        # Only the first word counts, so every sample is cut off on purpose.
        "tracking": {"warn": False},
        "checkpoint": {"keep": 1},
    }


def repeats_word(completions: list[str], word: list[str], **_: Any) -> list[float]:
    """Score 1 where a completion's first word is the row's word, and else 0."""
    scores = []
    for completion, expected in zip(completions, word, strict=True):
        first_word = re.findall(r"\w+", completion)[:1]
        scores.append(1.0 if first_word == [expected] else 0.0)
    return scores
