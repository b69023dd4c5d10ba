"""Finds, reads and checks all that a config names, the quickest first."""

import pkgutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankshift import sandbox
from rankshift.config import Config
from rankshift.config.private import with_variables
from rankshift.data.dataset import Dataset, Reader
from rankshift.data.prompts import PromptMaker
from rankshift.data.rows import Row
from rankshift.data.supervised import SupervisedPrompts
from rankshift.errors import InputError
from rankshift.hub.start import Inputs
from rankshift.models.files import ModelFiles, locate
from rankshift.preflight import internals, libraries, replay
from rankshift.preflight.frozen_models import find_frozen
from rankshift.preflight.own_code import OwnCode
from rankshift.preflight.supervised import RowCheck
from rankshift.samples.task import Prompt
from rankshift.scoring.references import doubter
from rankshift.storage import files
from rankshift.storage.code import Code

_TRAINING = "data.path"


def check_inputs(
    config: Config,
    code: Code | None = None,
    revision: str | None = None,
    with_weights: bool = True,
    keep_rows: bool = True,
) -> Inputs:
    """Find and check the model, the data and the user's code.

    `revision` is the model's commit, where the config names none. A dry run needs no weights, and
    only a job that starts on this host needs the rows.
    """
    config = with_variables(config)
    revision = config.model.revision or revision
    libraries.check(config)
    if config.rollout.replay_from:
        return _inputs_of_replay(config, code or {}, revision, with_weights)
    views = _views_with_data(config)
    maker = SupervisedPrompts if config.is_supervised else PromptMaker
    readers = {}
    for key, view in views.items():
        if view.data.path:
            with _about(key):
                needs_prompts = not (config.has_environments or config.has_agents)
                readers[key] = Reader(view.data, needs_prompts, maker)
    with (
        sandbox.configured(config.sandbox),
        closing(OwnCode(config, code or {}, runs_here=keep_rows)) as own,
    ):
        hashes = own.check()
        if keep_rows and (config.uses_sandbox or sandbox.__name__ in own.modules):
            sandbox.current().check()
        model = locate(config.model.name, with_weights, revision)
        tokenizer = _check_model(config, model, own.tool_schemas)
        frozen = find_frozen(config, model, tokenizer, with_weights)
        datasets = {
            key: _read(key, view, readers.get(key), tokenizer, own, keep_rows)
            for key, view in views.items()
        }
        data = next(iter(datasets.values()))
        if own.environment:
            own.environment.try_out(data)
    eval_data = [each for key, each in datasets.items() if key != _TRAINING]
    hashes["data"] = data.sha256
    if eval_data:
        hashes["eval"] = " ".join(each.sha256 for each in eval_data)
    if with_weights and frozen:
        hashes["frozen"] = {name: each.sha256() for name, each in frozen.items()}
    if with_weights:
        hashes["model"] = _model_hashes(config, model)
    return Inputs(
        model, data, eval_data, own.tool_schemas, own.code, hashes, frozen, frozenset(own.modules)
    )


def _views_with_data(config: Config) -> dict[str, Config]:
    """Return the config as the training data and each held-out set see it, by their keys."""
    views = {} if config.eval.only else {_TRAINING: config}
    for name, view in config.eval_sets.items():
        views[f"eval.sets.{name}" if name else "eval.path"] = view
    return views


def _read(
    key: str, view: Config, reader: Reader | None, tokenizer: Any, own: OwnCode, keep_rows: bool
) -> Dataset:
    """Read and check one set of rows. Without a reader they are the environment's own tasks."""

    def check(prompt: Prompt, row: Row) -> None:
        if prompt:
            tokenizer.check(prompt, row)
        if own.environment:
            own.environment.check_row(row)

    most = None if key == _TRAINING else view.eval.max_prompts
    if reader and view.is_supervised:
        rows = RowCheck(tokenizer, view)
        data = reader.read(rows.check, rows.doubt, most, keep_rows)
        return replace(data, longest_row=rows.longest)
    if reader:
        data = reader.read(check, doubter(view), most, keep_rows)
    else:
        data = _own_tasks(view, own, most)
    with nullcontext() if key == _TRAINING else _about(key):
        own.check_columns(data, view)
    return data


def _own_tasks(view: Config, own: OwnCode, most: int | None) -> Dataset:
    assert own.environment
    keys = own.environment.description.task_keys
    if keys is not None:
        return Dataset.of_tasks(keys[:most])
    if view.epochs and not view.eval.only:
        raise InputError("epochs needs data.path, or an environment with a task set. Set steps.")
    return Dataset.of_tasks(None)


def _inputs_of_replay(
    config: Config, code: Code, revision: str | None, with_weights: bool
) -> Inputs:
    """Check a replay's inputs, among which are neither the data nor the rewards and tools."""
    manifest = replay.source_of(config).read_manifest() or {}
    with closing(OwnCode(config, code)) as own:
        hashes = own.check()
    hashes["data"] = manifest["sha256"]["data"]
    internals.check(config)
    model = locate(config.model.name, with_weights, revision)
    if with_weights:
        hashes["model"] = _model_hashes(config, model)
    return Inputs(model, None, [], [], own.code, hashes, modules=frozenset(own.modules))


def _model_hashes(config: Config, model: ModelFiles) -> dict[str, str]:
    hashes = model.sha256()
    if config.model.chat_template:
        hashes["model.chat_template"] = files.sha256(Path(config.model.chat_template))
    return hashes


@contextmanager
def _about(key: str) -> Iterator[None]:
    """Put this key before the message of a refusal, unless that names a key of `data` itself."""
    try:
        yield
    except InputError as error:
        if str(error).startswith("data."):
            raise InputError(error) from None
        raise InputError(f"{key}: {error}") from None


def _check_model(config: Config, model: ModelFiles, tools: list[dict[str, Any]]) -> Any:
    """Refuse a model that is unfit for the tools, adapter or engine. Returns its tokenizer."""
    internals.check(config)
    # transformers takes seconds to import.
    from rankshift.chat.format import ChatFormat
    from rankshift.chat.tokenizer import Tokenizer
    from rankshift.preflight.model import check_model

    tokenizer = Tokenizer(model, config, tools)
    if config.has_turns:
        keys = ("tools.functions", "tools.environment", "rollout.episode")
        with _about(next(filter(config.get, keys), "agent")):
            ChatFormat(tokenizer).check()
    check_model(model.folder, config)
    if config.rollout.traits.check:
        check_engine = pkgutil.resolve_name(config.rollout.traits.check)
        check_engine(model.folder, config.rollout)
    return tokenizer
