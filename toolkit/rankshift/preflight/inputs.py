"""Finds, reads and checks all that a config names, the quickest first."""

import pkgutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from rankshift.config import Config
from rankshift.config.loading import load_config
from rankshift.data.dataset import Reader
from rankshift.errors import InputError
from rankshift.models.files import ModelFiles, locate
from rankshift.preflight import libraries
from rankshift.preflight.own_code import OwnCode
from rankshift.preflight.resume import Resume
from rankshift.rewards.references import doubter
from rankshift.runtime.start import Inputs
from rankshift.storage import files
from rankshift.storage.code import Code
from rankshift.storage.run_folder import RunFolder


def check_inputs(
    config: Config, code: Code | None = None, with_weights: bool = True, keep_rows: bool = True
) -> Inputs:
    """A dry run needs no weights, and only a job that starts on this host needs the rows."""
    libraries.check(config)
    if config.rollout.replay_from:
        return _of_replay(config, code or {}, with_weights)
    with _about("data.path"):
        reader = Reader(config.data)
    with _about("eval.path"):
        held_out = config.data.model_copy(update=config.eval.model_dump(include={"path", "split"}))
        eval_reader = Reader(held_out) if config.eval.path else None
    with closing(OwnCode(config, code or {})) as own:
        hashes = own.check()
        model = locate(config.model.name, with_weights)
        checks = _tokenizer(config, model, own.tool_schemas).check, doubter(config)
        own.check_columns(data := reader.read(*checks, keep=keep_rows))
        hashes["data"], eval_data = data.sha256, None
        if eval_reader:
            eval_data = eval_reader.read(*checks, config.eval.max_prompts, keep_rows)
            hashes["eval"] = eval_data.sha256
            with _about("eval.path"):
                own.check_columns(eval_data)
    hashes = _with_model(config, model, hashes) if with_weights else hashes
    return Inputs(model, data, eval_data, own.tool_schemas, own.code, hashes)


def _of_replay(config: Config, code: Code, with_weights: bool) -> Inputs:
    """It needs neither the data nor the rewards and tools."""
    with _about("rollout.replay_from"):
        source = RunFolder.existing(config.rollout.replay_from or "")
        stored = load_config((source.read_manifest() or {})["config"])
        for key in ("rollout.prompts_per_step", "rollout.samples_per_prompt"):
            if stored.get(key) != config.get(key):
                raise InputError(f"{source.root} has {key}={stored.get(key)}. Set the same.")
        for path in map(source.archive, range(config.steps)):
            if not path.exists():
                raise InputError(f"{path} is missing.")
    with closing(OwnCode(config, code)) as own:
        hashes = own.check() | {"data": (source.read_manifest() or {})["sha256"]["data"]}
    model = locate(config.model.name, with_weights)
    hashes = _with_model(config, model, hashes) if with_weights else hashes
    return Inputs(model, None, None, [], own.code, hashes)


def _with_model(config: Config, model: ModelFiles, hashes: dict[str, Any]) -> dict[str, Any]:
    """Refuses a resume with other inputs."""
    hashes = hashes | {"model": model.sha256()}
    if template := config.model.chat_template:
        hashes["model"]["model.chat_template"] = files.sha256(Path(template))
    Resume(config).check_unchanged(hashes)
    return hashes


@contextmanager
def _about(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(error if str(error).startswith("data.") else f"{key}: {error}") from None


def _tokenizer(config: Config, model: ModelFiles, tools: list[dict[str, Any]]) -> Any:
    """Once the model has been found fit for the tools, the adapter and the engine."""
    # transformers takes seconds to import.
    from rankshift.models.shape import Shape
    from rankshift.models.tokenizer import Tokenizer
    from rankshift.rollout.tool_format import ToolFormat

    tokenizer = Tokenizer(model, config, tools)
    if tools:
        with _about("tools.functions"):
            ToolFormat(tokenizer).check()
    if config.lora.rank:
        Shape.of(model.folder, config)
    if check := config.rollout.traits.check:
        pkgutil.resolve_name(check)(model.folder, config.rollout)
    return tokenizer
