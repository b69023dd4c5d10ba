"""Finds, reads and checks all that a config names, the quickest first."""

import pkgutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from rankshift.config import Config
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


def check_inputs(
    config: Config, code: Code | None = None, with_weights: bool = True, keep_rows: bool = True
) -> Inputs:
    """A dry run needs no weights, and only a job that starts on this host needs the rows."""
    libraries.check(config)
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
    if with_weights:
        hashes["model"] = model.sha256()
        if template := config.model.chat_template:
            hashes["model"]["model.chat_template"] = files.sha256(Path(template))
        Resume(config).check_unchanged(hashes)
    return Inputs(model, data, eval_data, own.tool_schemas, own.code, hashes)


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
