"""Finds, reads and checks all that a config names, the quickest first."""

import pkgutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from rankshift.config import Config
from rankshift.config.private import with_variables
from rankshift.data.dataset import Dataset, Reader
from rankshift.data.prompts import Prompt
from rankshift.data.rows import Row
from rankshift.errors import InputError
from rankshift.hub.start import Inputs
from rankshift.models.files import ModelFiles, locate
from rankshift.preflight import internals, libraries
from rankshift.preflight.branch import weights_in
from rankshift.preflight.frozen_models import find_frozen
from rankshift.preflight.own_code import OwnCode
from rankshift.preflight.resume import Resume
from rankshift.preflight.settings import as_it_runs
from rankshift.scoring.references import doubter
from rankshift.storage import files
from rankshift.storage.code import Code
from rankshift.storage.run_folder import RunFolder

_TRAINING = "data.path"


def check_inputs(
    config: Config, code: Code | None = None, with_weights: bool = True, keep_rows: bool = True
) -> Inputs:
    """A dry run needs no weights, and only a job that starts on this host needs the rows."""
    config = with_variables(as_it_runs(config))
    libraries.check(config)
    if config.rollout.replay_from:
        return _of_replay(config, code or {}, with_weights)
    views = _views_with_data(config)
    readers = {}
    for key, view in views.items():
        if view.data.path:
            with _about(key):
                readers[key] = Reader(view.data, needs_prompts=not config.has_environments)
    with closing(OwnCode(config, code or {}, runs_here=keep_rows)) as own:
        hashes = own.check()
        model = _locate(config, with_weights)
        tokenizer = _tokenizer(config, model, own.tool_schemas)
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
    hashes = _with_model(config, model, hashes) if with_weights else hashes
    return Inputs(
        model, data, eval_data, own.tool_schemas, own.code, hashes, frozen, frozenset(own.modules)
    )


def _views_with_data(config: Config) -> dict[str, Config]:
    """The run as its training data and each held-out set see it, by the key that names them."""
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


def check_disk(config: Config, inputs: Inputs) -> None:
    """Before a settled config is queued. The job checks again as it starts."""
    from rankshift.models.shape import Shape  # torch takes seconds to import
    from rankshift.preflight.disk_plan import DiskPlan

    shape = Shape.of(inputs.model.folder, config, inputs.frozen)
    DiskPlan(config, shape, config.slurm.gpus_per_node > 0).check()


def _of_replay(config: Config, code: Code, with_weights: bool) -> Inputs:
    """It needs neither the data nor the rewards and tools."""
    with _about("rollout.replay_from"):
        source = RunFolder.existing(config.rollout.replay_from or "")
    stored = (source.read_manifest() or {})["sha256"]
    with closing(OwnCode(config, code)) as own:
        hashes = own.check() | {"data": stored["data"]}
    internals.check(config)
    model = _locate(config, with_weights)
    if with_weights:
        hashes = _with_model(config, model, hashes)
        if weights_in(hashes["model"]) != weights_in(stored["model"]):
            raise InputError(
                f"model.name: {config.model.name} is not the model from which {source.root} "
                "started. A replay trains that model on its own samples."
            )
    return Inputs(model, None, [], [], own.code, hashes, modules=frozenset(own.modules))


def _locate(config: Config, with_weights: bool) -> ModelFiles:
    """A resume stays with its commit, wherever the hub's branch has moved."""
    revision = config.model.revision or Resume(config).revision
    return locate(config.model.name, with_weights, revision)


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
    internals.check(config)
    # transformers takes seconds to import.
    from rankshift.chat.format import ChatFormat
    from rankshift.chat.tokenizer import Tokenizer
    from rankshift.preflight.model import check_model

    tokenizer = Tokenizer(model, config, tools)
    if config.has_turns:
        keys = ("tools.functions", "tools.environment", "rollout.episode")
        with _about(next(filter(config.get, keys))):
            ChatFormat(tokenizer).check()
    check_model(model.folder, config)
    if check := config.rollout.traits.check:
        pkgutil.resolve_name(check)(model.folder, config.rollout)
    return tokenizer
