"""Finds bad input before any rank starts. Nothing here writes to the run folder."""

import hashlib
import importlib.metadata
import logging
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankshift import __version__
from rankshift.config import Config, dotted_keys
from rankshift.config_file import load_config
from rankshift.errors import InputError, JobError
from rankshift.models.files import locate, model_files
from rankshift.rollout.frozen import Code, Source
from rankshift.rollout.helper import Helper
from rankshift.rollout.scoring import KEYWORDS
from rankshift.runtime import engines
from rankshift.storage import files, run_folder
from rankshift.storage.prompts import PromptIndex, index_prompts
from rankshift.storage.run_folder import RunFolder

log = logging.getLogger("rankshift")

_MAY_CHANGE = (
    "output",
    "steps",
    "ranks",
    "slurm",
    "checkpoint",
    "scoring",
    "offload.residents",
    "rollout.engine_args",
)
_LIBRARIES = ("torch", "transformers", "tokenizers", "numpy", "mpi4py", "h5py", "submitit")


@dataclass(frozen=True)
class Inputs:
    """The things that a config names, found and checked."""

    model: Path
    prompts: PromptIndex
    code: Code
    hashes: dict[str, Any]


def is_finished(config: Config) -> bool:
    """Whether the run's folder holds all its steps. Refuses a folder that it may not write in."""
    folder = RunFolder(config.output)
    summary = folder.read_summary() if folder.read_manifest() else None
    if earlier := _earlier_manifest(folder):
        _check_same_settings(config, load_config(earlier["config"]))
        if (done := summary["steps"] if summary else folder.saved_steps()) > config.steps:
            raise InputError(
                f"steps is {config.steps}, and {folder.root} already holds {done}. "
                "Choose another output."
            )
    if summary and summary["steps"] == config.steps:
        return True
    folder.check_writable()
    folder.check_unused()
    return False


def check_inputs(config: Config, code: Code | None = None, with_weights: bool = True) -> Inputs:
    """Check the data, rewards and model, the quickest first. A dry run needs no weights."""
    engines.versions(config)
    prompts = index_prompts(config.data)
    reward_hashes, code = _check_rewards(config, code or {}, prompts.columns)
    model = locate(config.model.name, with_weights)
    from rankshift.models.tokenizer import Tokenizer  # transformers takes seconds to import

    index_prompts(config.data, Tokenizer.of(model, config).check)
    engines.check(config, model)
    if not with_weights:
        return Inputs(model, prompts, code, {})
    model_hashes = {path.name: files.sha256(path) for path in model_files(model)}
    hashes = {"model": model_hashes, "data": prompts.sha256, "rewards": reward_hashes}
    hashes["code"] = {source.module: _sha256(source) for source in code.values()}
    check_unchanged(config, inputs := Inputs(model, prompts, code, hashes))
    return inputs


def frozen(config: Config) -> dict[str, Any]:
    """The thread count and GPU fraction that a reproducible run started with, and must keep."""
    earlier = _earlier_manifest(RunFolder(config.output))
    if not earlier or not config.reproducible:
        return {}
    return {"threads": earlier["threads"], "gpu_fraction": earlier.get("gpu_fraction", 0.0)}


def make_manifest(
    config: Config, inputs: Inputs, settled: dict[str, Any], hardware: dict[str, Any]
) -> dict[str, Any]:
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    libraries |= engines.versions(config)
    return {
        "format": run_folder.FORMAT,
        "versions": {"rankshift": __version__, "python": platform.python_version(), **libraries},
        "hardware": hardware,
        **settled,
        "sha256": inputs.hashes,
        "config": config.model_dump(),
    }


def _earlier_manifest(folder: RunFolder) -> dict[str, Any] | None:
    # A job that never finished a step has left nothing to protect, and a fix may change anything.
    manifest = folder.read_manifest()
    return manifest if manifest and (folder.read_metrics() or folder.checkpoints()) else None


def _check_same_settings(config: Config, earlier: Config) -> None:
    for key in dotted_keys():
        may_change = key in (*_MAY_CHANGE, "train.decay_until") or key.split(".")[0] in _MAY_CHANGE
        if not may_change and config.get(key) != earlier.get(key):
            raise InputError(
                f"{config.output} holds a run with {key}={earlier.get(key)}, and this config has "
                f"{config.get(key)}. A resume may change only {', '.join(_MAY_CHANGE[1:])}. "
                "Choose another output."
            )
    if config.decay_until != earlier.decay_until:
        raise InputError(
            f"{config.output} holds a run whose rate decays until step {earlier.decay_until}, and "
            f"this config would change that. Set train.decay_until={earlier.decay_until}."
        )
    threads = frozen(config).get("threads")
    if threads and config.ranks.threads not in ("auto", threads):
        raise InputError(
            f"{config.output} holds a reproducible run with ranks.threads={threads}. "
            "Another count would change its bits."
        )


def check_unchanged(config: Config, inputs: Inputs) -> None:
    """Refuse to resume a run on other inputs."""
    earlier = (_earlier_manifest(RunFolder(config.output)) or {}).get("sha256", {})
    rewards = (
        "code"
        if "code" in earlier and inputs.hashes["rewards"] == earlier["rewards"]
        else "rewards"
    )
    names = {"model": config.model.name, "data": config.data.path, rewards: "the reward code"}
    for part, name in names.items() if earlier else ():
        if inputs.hashes[part] == earlier[part]:
            continue
        change = f"{name} has changed since the run in {config.output} started"
        if part != rewards or config.reproducible:
            raise InputError(f"{change}. Restore it, or choose another output.")
        log.warning("%s.", change)


def _sha256(source: Source) -> str:
    return hashlib.sha256(source.content).hexdigest()


def _check_rewards(
    config: Config, code: Code, columns: tuple[str, ...]
) -> tuple[dict[str, str | None], Code]:
    """The hash of each reward's file, and the user's modules as they were imported."""
    try:
        helper = Helper(config.rewards, code)
    except (JobError, TimeoutError) as error:
        raise InputError(f"rewards: {error}") from None
    helper.close()
    others = [column for column in columns if column != config.data.prompt_column]
    for reward in helper.rewards:
        for name in reward.required:
            if name not in (*KEYWORDS, *others):
                raise InputError(
                    f'rewards: {reward.name} needs a column "{name}" in {config.data.path}. '
                    f"It can be given: {', '.join([*KEYWORDS, *others])}."
                )

    def sha256(path: str) -> str:
        return _sha256(helper.code[path]) if path in helper.code else files.sha256(Path(path))

    return {r.name: sha256(r.source) if r.source else None for r in helper.rewards}, helper.code
