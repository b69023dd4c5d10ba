"""Finds a model's files, fetching them once, so that no rank ever asks the hub."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import filter as matching
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import is_zipfile

from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache
from safetensors import SafetensorError, safe_open

from rankshift.errors import InputError, first_line
from rankshift.storage import files

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*")
# transformers takes the first of these that a folder has.
_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt")
# Trainer leaves these beside a model. Nothing reads them, and some mirrors list but lack them.
LOGS = ("_results.json", "trainer_state.json")
LICENCES = ("LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*")
_TEMPLATES = "additional_chat_templates/"
_CONFIG = "config.json"
_ADAPTER = "adapter_config.json"


class ModelFiles(NamedTuple):
    folder: Path
    adapters: tuple[Path, ...] = ()
    """The adapters to merge into the model, in this order."""

    @property
    def tokenizer(self) -> Path:
        """The folder of the last adapter that has a tokenizer, or else the model's."""
        for adapter in reversed(self.adapters):
            if _has_tokenizer(adapter):
                return adapter
        return self.folder

    @property
    def commit(self) -> str | None:
        """The hub's commit of the model or adapter that was asked for."""
        return _commit_of(self.adapters[-1] if self.adapters else self.folder)

    @property
    def base_commit(self) -> str | None:
        """The hub's commit of the model under any adapters."""
        return _commit_of(self.folder)

    def sha256(self) -> dict[str, str]:
        """Hash each file that decides what the model computes."""
        hashes = {}
        for depth, folder in enumerate([self.folder, *self.adapters]):
            small = sorted(path for pattern in SMALL_FILES for path in folder.glob(pattern))
            for path in small + _weight_files(folder):
                hashes["adapter/" * depth + path.name] = files.sha256(path)
        return hashes


def _commit_of(folder: Path) -> str | None:
    return folder.name if folder.parent.name == "snapshots" else None


def read_tensors(path: Path) -> dict[str, Any]:
    """Map the tensors of a file, or of a model's or an adapter's folder, without a copy."""
    import torch  # it takes seconds to import

    shards = [path]
    if path.is_dir():
        found = _weight_files(path)
        shards = sorted({*found, *_listed_shards(found)})
    tensors: dict[str, Any] = {}
    for shard in shards:
        if shard.suffix == ".safetensors":
            file = safe_open(shard, "pt")
            tensors |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        else:
            # The oldest files are no zip archives, and cannot be mapped.
            tensors |= torch.load(shard, "cpu", weights_only=True, mmap=is_zipfile(shard))
    return tensors


def read_checkpoint(folder: Path, named: str | None) -> dict[str, Any]:
    """Map just those tensors that `from_pretrained` reads. A config may have `named` their file."""
    choices = [named] if named else _ENTRIES
    entry = next(folder / name for name in choices if (folder / name).is_file())
    shards = [entry]
    if entry.suffix == ".json":
        names = set(files.read_json(entry)["weight_map"].values())
        shards = [folder / name for name in sorted(names)]
    tensors: dict[str, Any] = {}
    for shard in shards:
        tensors |= read_tensors(shard)
    return tensors


def are_the_same(hashes: dict[str, str], others: dict[str, str]) -> bool:
    """Whether two results of `ModelFiles.sha256` differ in nothing but training logs."""
    differences = hashes.items() ^ others.items()
    return all(name.endswith(LOGS) for name, _ in differences)


def locate(
    name: str,
    with_weights: bool = True,
    revision: str | None = None,
    adapters: tuple[Path, ...] = (),
) -> ModelFiles:
    """Find a model by its folder or its name on the hub. An adapter leads on to its base."""
    if os.path.isdir(name) or name[0] == "/":
        folder = Path(name).absolute()
    else:
        folder = _fetch(name, with_weights, revision)
    if not folder.is_dir():
        raise InputError(f"model.name: there is no folder {folder}.")
    missing = _what_is_missing(folder, with_weights)
    if missing:
        raise InputError(f"model.name: {name} has no {missing}.")
    _refuse_damaged_weights(folder)
    if not _is_adapter(folder):
        return ModelFiles(folder, adapters)
    settings = files.read_json(folder / _ADAPTER)
    base = settings.get("base_model_name_or_path")
    if not base or folder in adapters:
        raise InputError(f"model.name: {folder / _ADAPTER} does not name a base model.")
    return locate(base, with_weights, settings.get("revision"), (folder, *adapters))


def locate_config(name: str, revision: str | None = None) -> ModelFiles:
    """Find a model of which only the sizes are needed, so that its config.json is enough."""
    if os.path.isdir(name) or name[0] == "/":
        folder = Path(name).absolute()
        if (folder / _CONFIG).exists() and not _is_adapter(folder):
            return ModelFiles(folder)
    else:
        with suppress(ValueError):
            cached = try_to_load_from_cache(name, _CONFIG, revision=revision)
            if isinstance(cached, str):
                return ModelFiles(Path(cached).parent)
    return locate(name, with_weights=False, revision=revision)


def _refuse_damaged_weights(folder: Path) -> None:
    for path in _weight_files(folder):
        if path.suffix != ".safetensors":
            continue
        try:
            safe_open(path, "numpy")
        except SafetensorError as error:
            raise InputError(f"model.name: {path} is damaged: {error}.") from None


def _is_adapter(folder: Path) -> bool:
    return (folder / _ADAPTER).exists() and not any(folder.glob(_WEIGHTS[0]))


def _has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*")) or any(folder.glob("vocab*"))


def _weight_files(folder: Path) -> list[Path]:
    """List the folder's weights, in the first format that it has."""
    for pattern in _WEIGHTS:
        found = sorted(folder.glob(pattern))
        if found:
            return found
    return []


def _listed_shards(weights: list[Path]) -> list[Path]:
    """List the shards in these files' index, which may have more, such as `mtp.safetensors`."""
    if not weights:
        return []
    folder = weights[0].parent
    stem = "model" if weights[0].suffix == ".safetensors" else "pytorch_model"
    index = folder / f"{stem}{weights[0].suffix}.index.json"
    if not index.exists():
        return []
    names = set(files.read_json(index)["weight_map"].values())
    return [folder / name for name in sorted(names)]


def _what_is_missing(folder: Path, with_weights: bool) -> str | None:
    if not ((folder / _CONFIG).exists() or _is_adapter(folder)):
        return _CONFIG
    if with_weights:
        weights = _weight_files(folder)
        if not weights:
            return "weights (model.safetensors)"
        for shard in _listed_shards(weights):
            if not shard.exists():
                return shard.name
    if not (_has_tokenizer(folder) or _is_adapter(folder)):
        return "tokenizer (tokenizer.json)"
    return None


def _fetch(name: str, with_weights: bool, revision: str | None) -> Path:
    """Return the model's folder in the hub's cache, after downloading what that lacks."""
    try:
        for file in (_CONFIG, _ADAPTER):
            cached = try_to_load_from_cache(name, file, revision=revision)
            if isinstance(cached, str) and not _what_is_missing(Path(cached).parent, with_weights):
                return Path(cached).parent
        return _download(name, with_weights, revision)
    # The hub's client raises its own errors, its HTTP library's and the system's.
    except Exception as error:
        raise InputError(
            f"model.name: {name} is not a folder, and the Hugging Face hub did not provide it "
            f"({first_line(error)})"
        ) from None


def _download(name: str, with_weights: bool, revision: str | None) -> Path:
    # snapshot_download asks for the repository's tree, which not every mirror of the hub has.
    names = []
    for sibling in model_info(name, revision=revision).siblings or ():
        is_in_a_subfolder = "/" in sibling.rfilename.removeprefix(_TEMPLATES)
        if not is_in_a_subfolder and not sibling.rfilename.endswith(LOGS):
            names.append(sibling.rfilename)
    wanted = _matching_any(names, SMALL_FILES)
    if with_weights:
        wanted += _weights_among(names)
    download = partial(hf_hub_download, name, revision=revision)
    with ThreadPoolExecutor(8) as threads:
        paths = threads.map(download, wanted)
        folder = min(Path(path).parent for path in paths)
        if with_weights:
            shards = _listed_shards(_weight_files(folder))
            missing = [shard.name for shard in shards if not shard.exists()]
            list(threads.map(download, missing))
    for licence in _matching_any(names, LICENCES):
        # Some mirrors list these, but lack them.
        with suppress(OSError):
            download(licence)
    return folder


def _matching_any(names: list[str], patterns: tuple[str, ...]) -> list[str]:
    found = []
    for pattern in patterns:
        found += matching(names, pattern)
    return found


def _weights_among(names: list[str]) -> list[str]:
    """Pick the weights from a repository's files, in the first format that it has."""
    for pattern in _WEIGHTS:
        found = matching(names, pattern)
        if found:
            return found
    return []
