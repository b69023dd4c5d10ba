"""`rankshift evaluate`: a job without steps, in which version 0 meets the held-out sets."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rankshift.config import yaml_file
from rankshift.config.loading import load_config, set_key
from rankshift.errors import InputError
from rankshift.storage.run_folder import RunFolder, unused_name

_NO_TRAINING = [
    "eval.only=true",
    "train={backend: torch, kl_coef: 0, epochs: 1, updates_per_step: 1}",
]
_NO_TRAINING += [
    "train.teacher=null",
    "lora.rank=null",
    "checkpoint.start_from=null",
    "ranks.policy=elastic",
]


def evaluate(path: Path, overrides: list[str], run: Callable[..., object]) -> dict[str, Any]:
    """`run` takes a config and its code. Returns the line of eval.jsonl."""
    values = {"output": "runs/model"} | yaml_file.read(path)
    if "path" not in (values.get("data") or {}):
        set_key(values, "data.path", "unused")
    config = load_config(values, [*overrides, *_NO_TRAINING])
    if not any(override.startswith("output=") for override in overrides):
        config = config.model_copy(update={"output": unused_name(f"{config.output}-evaluation")})
    elif RunFolder(config.output).summary.exists() or RunFolder(config.output).read_metrics():
        raise InputError(f"output: {config.output} already holds a run. Choose another output.")
    run(config, {})
    return RunFolder(config.output).read_evaluations()[-1]
