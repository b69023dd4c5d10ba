"""Finds bad input before any rank starts. Nothing here writes to the run folder."""

import importlib.metadata
import logging
import platform
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rankshift import __version__
from rankshift.config import Config, dotted_keys
from rankshift.config_file import load_config
from rankshift.data.dataset import Dataset, Reader
from rankshift.errors import InputError
from rankshift.models.files import locate, model_files
from rankshift.rollout.frozen import Code
from rankshift.runtime import engines, trackers
from rankshift.runtime.own_code import OwnCode
from rankshift.storage import files, run_folder
from rankshift.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from rankshift.models.tokenizer import Tokenizer

log = logging.getLogger("rankshift")

_MAY_CHANGE = (
    "output",
    "steps",
    "ranks",
    "slurm",
    "checkpoint",
    "scoring",
    "eval",
    "tracking",
    "tools.timeout_seconds",
    "tools.processes",
    "lora.export",
    "offload.residents",
    "rollout.engine_args",
)
_LIBRARIES = ("torch", "transformers", "tokenizers", "numpy", "mpi4py", "h5py", "submitit")


@dataclass(frozen=True)
class Inputs:
    """The things that a config names, found and checked."""

    model: Path
    data: Dataset
    eval_data: Dataset | None
    tool_schemas: list[dict[str, Any]]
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
    folder.check_writable([folder.evaluations] + [folder.adapter] * bool(config.lora.rank))
    folder.check_unused()
    return False


def check_inputs(
    config: Config, code: Code | None = None, with_weights: bool = True, keep_rows: bool = True
) -> Inputs:
    """Check all that a config names, the quickest first.

    A dry run needs no weights, and only a job that starts on this host needs the rows.
    """
    engines.versions(config)
    trackers.check(config)
    with _about("data.path"):
        reader = Reader(config.data)
    with _about("eval.path"):
        held_out = config.data.model_copy(
            update={"path": config.eval.path, "split": config.eval.split}
        )
        eval_reader = Reader(held_out) if config.eval.path else None
    with closing(OwnCode(config, code or {})) as own:
        own.check_tools_and_loss()
        model = locate(config.model.name, with_weights)
        tokenizer = _check_model(config, model, own.tool_schemas)
        own.check_columns(data := reader.read(tokenizer.check, keep=keep_rows))
        eval_data = None
        if eval_reader:
            eval_data = eval_reader.read(tokenizer.check, config.eval.max_prompts, keep_rows)
            with _about("eval.path"):
                own.check_columns(eval_data)
        hashes: dict[str, Any] = {"data": data.sha256, **own.hashes()}
    inputs = Inputs(model, data, eval_data, own.tool_schemas, own.code, hashes)
    if eval_data:
        hashes["eval"] = eval_data.sha256
    if with_weights:
        hashes["model"] = {path.name: files.sha256(path) for path in model_files(model)}
        if template := config.model.chat_template:
            hashes["model"]["model.chat_template"] = files.sha256(Path(template))
        check_unchanged(config, inputs)
    return inputs


@contextmanager
def _about(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(error if str(error).startswith("data.") else f"{key}: {error}") from None


def _check_model(config: Config, model: Path, tools: list[dict[str, Any]]) -> "Tokenizer":
    # transformers takes seconds to import.
    from rankshift.models.shape import Shape
    from rankshift.models.tokenizer import Tokenizer
    from rankshift.rollout.tool_format import ToolFormat

    tokenizer = Tokenizer(model, config, tools)
    if tools:
        with _about("tools.functions"):
            ToolFormat(tokenizer).check()
    if config.lora.rank:
        Shape.of(model, config)
    engines.check(config, model)
    return tokenizer


def _optional_libraries(config: Config) -> list[str]:
    has_math = any(reward.function == "math" for reward in config.named_rewards.values())
    return ["peft"] * bool(config.lora.rank) + ["math-verify", "sympy"] * has_math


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
    libraries |= {name: importlib.metadata.version(name) for name in _optional_libraries(config)}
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
    if len({hashes.get("eval") for hashes in (earlier, inputs.hashes)} - {None}) > 1:
        log.warning("the held-out prompts have changed, and eval.jsonl keeps the earlier results.")
    has_more = config.tools.functions or ":" in config.train.loss
    own = "the code of the rewards, tools or loss" if has_more else "the reward code"
    names = {"model": config.model.name, "data": config.data.path, rewards: own}
    for part, name in names.items() if earlier else ():
        if inputs.hashes[part] == earlier[part]:
            continue
        change = f"{name} has changed since the run in {config.output} started"
        if part != rewards or config.reproducible:
            raise InputError(f"{change}. Restore it, or choose another output.")
        log.warning("%s.", change)
