"""Finds, reads and checks all that a config names, the quickest first."""

import pkgutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankshift import sandbox
from rankshift.config import Config
from rankshift.config.private import with_variables
from rankshift.config.views import PLAYERS, PROMPT_KEYS, TASK_KEYS, build_for_sets, set_key
from rankshift.data.dataset import Dataset, Reader
from rankshift.data.prompts import PromptMaker
from rankshift.data.rows import Row
from rankshift.data.supervised import SupervisedPrompts
from rankshift.errors import InputError
from rankshift.hub.start import Inputs
from rankshift.models.files import ModelFiles, locate
from rankshift.preflight import internals, libraries, replay
from rankshift.preflight.environment import check_task
from rankshift.preflight.frozen_models import find_frozen
from rankshift.preflight.images import image_reader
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
    views = config.views
    maker = SupervisedPrompts if config.is_supervised else PromptMaker
    readers = {}
    for key, view in views.items():
        if view.data.path:
            with _about(key):
                readers[key] = Reader(view.data, not view.makes_own_prompts, maker)
    with sandbox.configured(config.sandbox), ExitStack() as helpers:
        owns, hashes = _check_code(config, code or {}, keep_rows, helpers)
        first = next(iter(owns.values()))
        if keep_rows and (config.uses_sandbox or sandbox.__name__ in first.modules):
            sandbox.current().check()
        model = locate(config.model.name, with_weights, revision)
        schemas = {key: own.tool_schemas for key, own in owns.items()}
        tokenizers = _check_model(config, model, schemas)
        frozen = find_frozen(config, model, next(iter(tokenizers.values())), with_weights)
        datasets = {
            key: _read(key, view, readers.get(key), tokenizers[key], owns[key], keep_rows)
            for key, view in views.items()
        }
        tried = set()
        for key, own in owns.items():
            if own.environment and own not in tried:
                tried.add(own)
                with _about_a_set(key):
                    own.environment.try_out(datasets[key])
    data = {name: datasets[set_key(name, False)] for name in config.training_sets}
    eval_data = [datasets[set_key(name, True)] for name in config.eval_sets]
    hashes["data"] = next(iter(datasets.values())).sha256
    if data and config.data.sets:
        hashes["data"] = {name: each.sha256 for name, each in data.items()}
    if eval_data:
        hashes["eval"] = " ".join(each.sha256 for each in eval_data)
    if with_weights and frozen:
        hashes["frozen"] = _frozen_hashes(config, frozen)
    if with_weights:
        hashes["model"] = _model_hashes(config, model)
    modules = frozenset(first.modules)
    image_tokens = max(each.image_tokens for each in datasets.values())
    return Inputs(
        model, data, eval_data, schemas, first.code, hashes, frozen, modules, image_tokens
    )


def _check_code(
    config: Config, code: Code, runs_here: bool, helpers: ExitStack
) -> tuple[dict[str, OwnCode], dict[str, Any]]:
    """Check each set's code. Returns it by the sets' keys, and its hashes.

    The first set's takes in the sources of all.
    """

    def check(key: str, view: Config) -> OwnCode:
        with _about_a_set(key):
            own = helpers.enter_context(closing(OwnCode(view, code, runs_here)))
            own.check_set()
        return own

    owns = build_for_sets(config, TASK_KEYS, check)
    first, *others = dict.fromkeys(owns[key] for key in _deciding(config))
    hashes = first.check_shared(others)
    for own in owns.values():
        first.note_imports(own)
    return owns, hashes


def _deciding(config: Config) -> dict[str, Config]:
    """Return the views that a run's result rests on. A resume may change a held-out set's."""
    views = config.views.items()
    return {key: view for key, view in views if config.eval.only or key.startswith("data.")}


def _read(
    key: str, view: Config, reader: Reader | None, tokenizer: Any, own: OwnCode, keep_rows: bool
) -> Dataset:
    """Read and check one set of rows. Without a reader they are the environment's own tasks."""

    def check(prompt: Prompt, row: Row) -> None:
        if prompt:
            tokenizer.check(prompt, row)
        check_task(row, own.task_keys)

    most = view.eval.max_prompts if key.startswith("eval.") else None
    images = image_reader(view, tokenizer)
    with _about_a_set(key):
        if reader and view.is_supervised:
            rows = RowCheck(tokenizer, view)
            data = reader.read(rows.check, rows.doubt, most, keep_rows, images)
            return replace(data, longest_row=rows.longest)
        if reader:
            data = reader.read(check, doubter(view), most, keep_rows, images)
        else:
            data = _own_tasks(view, own, most)
    with nullcontext() if key == _TRAINING else _about(key):
        own.check_columns(data, view)
    return data


def _own_tasks(view: Config, own: OwnCode, most: int | None) -> Dataset:
    if own.task_keys is not None:
        return Dataset.of_tasks(own.task_keys[:most])
    if not own.environment:
        raise InputError("data.path is required, since agent.function has no task set.")
    if view.epochs and not view.eval.only:
        raise InputError("epochs needs data.path, or an environment with a task set. Set steps.")
    return Dataset.of_tasks(None)


def _inputs_of_replay(
    config: Config, code: Code, revision: str | None, with_weights: bool
) -> Inputs:
    """Check a replay's inputs, among which are neither the data nor the rewards and tools."""
    manifest = replay.source_of(config).read_manifest() or {}
    with closing(OwnCode(config, code)) as own:
        hashes = own.check_shared()
    hashes["data"] = manifest["sha256"]["data"]
    internals.check(config)
    model = locate(config.model.name, with_weights, revision)
    if with_weights:
        hashes["model"] = _model_hashes(config, model)
    image_tokens = manifest.get("image_tokens", 0)
    return Inputs(model, {}, [], {}, own.code, hashes, {}, frozenset(own.modules), image_tokens)


def _frozen_hashes(config: Config, frozen: dict[str, ModelFiles]) -> dict[str, Any]:
    names = {config.train.teacher}
    for view in _deciding(config).values():
        names |= {reward.model for reward in view.named_rewards.values()}
    keys = [key for key, name in config.frozen_models.items() if name in names]
    return {key: frozen[key].sha256() for key in keys}


def _model_hashes(config: Config, model: ModelFiles) -> dict[str, str]:
    hashes = model.sha256()
    if config.model.chat_template:
        hashes["model.chat_template"] = files.sha256(Path(config.model.chat_template))
    return hashes


@contextmanager
def _about(key: str) -> Iterator[None]:
    """Put this key before the message of a refusal, unless that names a key of `data` itself.

    A named set may have its own of those.
    """
    try:
        yield
    except InputError as error:
        if str(error).startswith("data.") and ".sets." not in key:
            raise InputError(error) from None
        raise InputError(f"{key}: {error}") from None


def _about_a_set(key: str) -> AbstractContextManager[None]:
    """Say which set a refusal is about, if the set has a name."""
    return _about(key) if ".sets." in key else nullcontext()


def _check_model(
    config: Config, model: ModelFiles, schemas: dict[str, list[dict[str, Any]]]
) -> dict[str, Any]:
    """Refuse a model that is unfit for the tools, adapter or engine. Returns the tokenizers."""
    internals.check(config)
    # transformers takes seconds to import.
    from rankshift.chat.format import ChatFormat
    from rankshift.chat.tokenizer import Tokenizer
    from rankshift.preflight.model import check_model

    def check_format(key: str, view: Config) -> Tokenizer:
        tokenizer = Tokenizer(model, view, schemas[key])
        if view.has_turns:
            with _about_a_set(key), _about(next(filter(view.get, PLAYERS))):
                ChatFormat(tokenizer).check()
        return tokenizer

    tokenizers = build_for_sets(config, PROMPT_KEYS, check_format)
    check_model(model.folder, config)
    if config.rollout.traits.check:
        check_engine = pkgutil.resolve_name(config.rollout.traits.check)
        check_engine(model.folder, config.rollout)
    return tokenizers
