"""`rankshift reproduce`: run again from a manifest and its frozen code, and compare the bits."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rankshift.config import Config, dotted_keys
from rankshift.config.loading import load_config
from rankshift.config.private import public_values
from rankshift.config.rules import OnResume
from rankshift.config.settings import rule_of, without_idle_settings
from rankshift.errors import InputError, JobError
from rankshift.preflight.replay import without_sampler_settings
from rankshift.printing import log
from rankshift.storage import code, new_folder, parent
from rankshift.storage.archives import read_samples
from rankshift.storage.run_folder import RunFolder

# What the schedule decides, and so what may differ between runs that have learned the same.
_SCHEDULE_METRICS = (
    "trainers",
    "step_time",
    "epoch",
    "rewards/",
    "completions/stripped",
    "tools/",
    "sets/",
    "reward_timeouts",
    "lost_samples",
    "sampling/handed_back",
)
_SCHEDULE_FACTS = ("format", "defaults", "shards", "hardware.workers", "hardware.nodes")
# A reproduction sets these itself, to what they came to in the original.
_SET_ANEW = (
    "epochs",
    "rollout.replay_from",
    "checkpoint.start_from",
    "ranks.threads",
    "offload.gpu_fraction",
    "train.max_rank_tokens",
)
_NOT_REPLAYED = ("sha256.rewards", "sha256.code", "sha256.eval", "sha256.frozen", "versions.vllm")


def reproduce(root: Path, overrides: list[str], submit: bool, run: Callable[..., object]) -> None:
    """Repeat a finished run, and raise JobError unless it ends on the same weights.

    `run` takes a config and its code, and returns when the run has ended.
    """
    original = RunFolder.existing(root)
    summary = original.read_final_summary()
    if not summary:
        raise InputError(f"{root} has not finished, so there are no weights to compare with.")
    if not summary["steps"]:
        raise InputError(f"{root} holds an evaluation, so there are no weights to compare with.")
    config = _config_to_repeat(original, overrides, submit)
    if not config.reproducible:
        log.warning(
            "the run was made without reproducible: true or replay, so its bits may not repeat."
        )
    with ExitStack() as stack:
        if not any(override.startswith("output=") for override in overrides):
            output = stack.enter_context(new_folder.beside(root.resolve(), "reproduced"))
            config = config.model_copy(update={"output": str(output)})
        elif Path(config.output).resolve() == root.resolve():
            raise InputError("output is the original's folder. Choose another, or leave it out.")
        run(config, code.read(original.code))
    if new_folder.is_first_rank():
        _compare(original, RunFolder(config.output))


def _compare(original: RunFolder, again: RunFolder) -> None:
    expected = (original.read_summary() or {})["weights_sha256"]
    found = (again.read_summary() or {})["weights_sha256"]
    if found == expected:
        log.info(f"reproduced: the weights are the same bits (SHA-256 {expected})")
        return
    from rankshift.models.export import have_trained_the_same  # torch takes seconds to import

    if have_trained_the_same(original, again):
        log.info("reproduced: the weights are the same bits, in an export of another form")
        return
    is_replay = bool(again.read_config().rollout.replay_from)
    changes = list(_differences(_facts(original, is_replay), _facts(again, is_replay)))
    if is_replay:
        changes = [line for line in changes if not line.startswith(_NOT_REPLAYED)]
    if changes:
        reason = "\n  ".join(["What differs, as original -> now:", *changes])
    else:
        reason = "Inputs, settings, library versions and hardware are the same."
    raise JobError(f"not reproduced: {_first_difference(original, again)}. {reason}")


def _facts(folder: RunFolder, is_replay: bool) -> dict[str, Any]:
    """Return a run's manifest, with only those settings that bear on what is learned."""
    config = Config.model_validate(without_idle_settings(folder.read_config()))
    public = Config.model_validate(public_values(config))
    settings = {}
    for key in dotted_keys():
        rule = rule_of(key)
        if rule.on_resume is not OnResume.FREE and (rule.scope.counts_in_replay or not is_replay):
            settings[key] = public.get(key)
    for key in _SET_ANEW:
        settings.pop(key, None)
    return (folder.read_manifest() or {}) | {"config": settings}


def _config_to_repeat(original: RunFolder, overrides: list[str], submit: bool) -> Config:
    manifest = original.read_manifest() or {}
    config = original.read_config()
    values = without_idle_settings(config)
    values["epochs"] = None
    # `elastic` and `auto` run on any number of workers.
    values["ranks"] |= {"policy": "elastic", "trainers": None, "script": None}
    values["train"]["shards"] = "auto"
    if not submit or config.slurm.gpus_per_node:
        values["ranks"]["workers"] = "auto"
    checkpoint = original.start_checkpoint()
    if checkpoint:
        values["checkpoint"]["start_from"] = str(parent.place_of(original, checkpoint).resolve())
    if config.reproducible:
        values["ranks"]["threads"] = manifest["threads"]
        values["offload"]["gpu_fraction"] = manifest.get("gpu_fraction", 0)
        values["train"]["max_rank_tokens"] = manifest.get("max_rank_tokens")
    if config.reproducible == "replay":
        values["rollout"]["replay_from"] = str(original.root.resolve())
    if values["rollout"]["replay_from"]:
        values["eval"] = {}
    if any(override.startswith("slurm.site=") for override in overrides):
        # A profile fills only the keys that are left out.
        values["slurm"] = {key: values["slurm"][key] for key in ("nodes", "time")}
    return without_sampler_settings(load_config(values, overrides))


def _first_difference(first: RunFolder, second: RunFolder) -> str:
    """Say at which step two runs part, and in what."""
    pairs = itertools.zip_longest(first.read_metrics(), second.read_metrics())
    for step, (before, after) in enumerate(pairs):
        if before is None or after is None:
            return f"step {step} is the first that differs: only one of the runs has it"
        fields = _differing_fields(first.archive(step), second.archive(step))
        learned = [key for key in before if key in after and not key.startswith(_SCHEDULE_METRICS)]
        metrics = [key for key in learned if before[key] != after[key]]
        if fields or metrics:
            where = f"the samples' {fields[0]}" if fields else metrics[0]
            return f"step {step} is the first that differs, in {where}"
    return "every step's samples and metrics agree, and the last update's weights do not"


def _differing_fields(first: Path, second: Path) -> list[str]:
    """List the fields in which two archives' samples differ, but for those empty in the first."""
    if not (first.exists() and second.exists()):
        return []
    fields = []
    for before, after in zip(read_samples([first]), read_samples([second]), strict=False):
        for key, value in before.items():
            if value not in (after.get(key), None, {}):
                fields.append(key)
    return fields


def _differences(before: Any, after: Any, key: str = "") -> Iterator[str]:
    """Yield a line for each value in which two manifests differ."""
    if key in _SCHEDULE_FACTS or before == after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        # A key that only the newer manifest has says nothing about the original.
        for name in before:
            yield from _differences(before[name], after.get(name), f"{key}.{name}".lstrip("."))
    else:
        yield f"{key}: {before} -> {after}"
