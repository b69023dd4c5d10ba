"""`rankshift reproduce`: run again from a manifest and its frozen code, and compare the bits."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rankshift.config import Config
from rankshift.config.loading import load_config
from rankshift.errors import InputError, JobError
from rankshift.printing import log
from rankshift.storage import code
from rankshift.storage.run_folder import RunFolder, unused_name
from rankshift.storage.trajectories import read_samples

# What the schedule decides, and so what may differ between runs that have learned the same.
_SCHEDULE_METRICS = (
    "trainers",
    "step_time",
    "epoch",
    "rewards/",
    "completions/stripped",
    "tools/",
    "reward_timeouts",
    "sampling/handed_back",
)
_SCHEDULE_FACTS = (
    *("config.output", "config.ranks", "config.slurm", "config.checkpoint", "config.scoring"),
    *("config.offload.gpu_fraction", "config.offload.residents"),
    *("hardware.workers", "hardware.nodes"),
)
_NOT_REPLAYED = (
    "config.rollout",
    "config.eval",
    "sha256.rewards",
    "sha256.code",
    "sha256.eval",
    "sha256.frozen",
    "versions.vllm",
)


def reproduce(root: Path, overrides: list[str], submit: bool, run: Callable[..., object]) -> None:
    """`run` takes a config and its code. Raises JobError unless it gives the same weights."""
    original = RunFolder.existing(root)
    if not (summary := original.read_summary()):
        raise InputError(f"{root} has not finished, so there are no weights to compare with.")
    config = _config_to_repeat(original, overrides, submit)
    if not config.reproducible:
        log.warning(
            "the run was made without reproducible: true or replay, so its bits may not repeat."
        )
    run(config, code.read(original.code))
    again = RunFolder(config.output)
    if (again.read_summary() or {})["weights_sha256"] == summary["weights_sha256"]:
        log.info(f"reproduced: the weights are the same bits (SHA-256 {summary['weights_sha256']})")
        return
    changes = list(_differences(original.read_manifest(), again.read_manifest()))
    if config.rollout.replay_from:
        changes = [line for line in changes if not line.startswith(_NOT_REPLAYED)]
    reason = "Inputs, settings, library versions and hardware are the same."
    lines = ["What differs, as original -> now:", *changes] if changes else [reason]
    raise JobError(f"not reproduced: {_first_difference(original, again)}. " + "\n  ".join(lines))


def _config_to_repeat(original: RunFolder, overrides: list[str], submit: bool) -> Config:
    manifest = original.read_manifest() or {}
    values, root = manifest["config"], original.root.resolve()
    values["output"] = unused_name(f"{root}-reproduced")
    # `elastic` runs on any number of workers.
    values["ranks"]["policy"] = "elastic"
    if not submit or values["slurm"]["gpus_per_node"]:
        values["ranks"]["workers"] = "auto"
    if values["reproducible"]:
        values["ranks"]["threads"] = manifest["threads"]
        values["offload"]["gpu_fraction"] = manifest.get("gpu_fraction", 0)
    if values["reproducible"] == "replay":
        stored = {"replay_from": str(root), "order": "fixed", "lag": 0, "engine": "torch"}
        values["rollout"] |= stored | {"engine_args": {}, "tensor_parallel": 1}
        values["eval"] = {}
    if any(override.startswith("slurm.site=") for override in overrides):
        # A profile fills only the keys that are left out.
        values["slurm"] = {key: values["slurm"][key] for key in ("nodes", "time")}
    config = load_config(values, overrides)
    if Path(config.output).resolve() == root:
        raise InputError("output is the original's folder. Choose another, or leave it out.")
    return config


def _first_difference(first: RunFolder, second: RunFolder) -> str:
    pairs = itertools.zip_longest(first.read_metrics(), second.read_metrics())
    for step, (before, after) in enumerate(pairs):
        if before is None or after is None:
            return f"step {step} is the first that differs: only one of the runs has it"
        archives = first.archive(step), second.archive(step)
        samples = [
            list(read_samples([path])) for path in archives if all(map(Path.exists, archives))
        ]
        fields = [
            key
            for a, b in zip(*samples, strict=False)
            for key in a
            if a[key] not in (b[key], None, {})
        ]
        learned = (k for k in before if k in after and not k.startswith(_SCHEDULE_METRICS))
        metrics = [key for key in learned if before[key] != after[key]]
        if fields or metrics:
            where = f"the samples' {fields[0]}" if fields else metrics[0]
            return f"step {step} is the first that differs, in {where}"
    return "every step's samples and metrics agree, and the last update's weights do not"


def _differences(before: Any, after: Any, key: str = "") -> Iterator[str]:
    if key in _SCHEDULE_FACTS or before == after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        # A key that only the newer manifest has says nothing about the original.
        for name in before:
            yield from _differences(before[name], after.get(name), f"{key}.{name}".lstrip("."))
    else:
        yield f"{key}: {before} -> {after}"
