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
    """To be merged into it, in this order."""

    @property
    def tokenizer(self) -> Path:
        return next(filter(_has_tokenizer, reversed(self.adapters)), self.folder)

    @property
    def commit(self) -> str | None:
        """On the hub, of what was asked for."""
        return _commit_of((self.folder, *self.adapters)[-1])

    @property
    def base_commit(self) -> str | None:
        """On the hub, of the model under any adapters."""
        return _commit_of(self.folder)

    def sha256(self) -> dict[str, str]:
        """Of the files that decide what the model computes."""
        return {
            "adapter/" * depth + path.name: files.sha256(path)
            for depth, folder in enumerate([self.folder, *self.adapters])
            for path in sorted(p for pattern in SMALL_FILES for p in folder.glob(pattern))
            + _weight_files(folder)
        }


def _commit_of(folder: Path) -> str | None:
    return folder.name if folder.parent.name == "snapshots" else None


def read_tensors(path: Path) -> dict[str, Any]:
    """Those of a file, or of a model's or an adapter's folder. They are mapped, and not copied."""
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


def are_the_same(hashes: dict[str, str], others: dict[str, str]) -> bool:
    return all(name.endswith(LOGS) for name, _ in hashes.items() ^ others.items())


def locate(
    name: str,
    with_weights: bool = True,
    revision: str | None = None,
    adapters: tuple[Path, ...] = (),
) -> ModelFiles:
    """`name` is a folder, or has a snapshot in the hub's cache. An adapter leads on to its base."""
    folder = Path(name).absolute() if os.path.isdir(name) or name[0] == "/" else None
    if not (folder := folder or _fetch(name, with_weights, revision)).is_dir():
        raise InputError(f"model.name: there is no folder {folder}.")
    if lack := _what_is_missing(folder, with_weights):
        raise InputError(f"model.name: {name} has no {lack}.")
    for path in (path for path in _weight_files(folder) if path.suffix == ".safetensors"):
        try:
            safe_open(path, "numpy")
        except SafetensorError as error:
            raise InputError(f"model.name: {path} is damaged: {error}.") from None
    if not _is_adapter(folder):
        return ModelFiles(folder, adapters)
    settings = files.read_json(folder / _ADAPTER)
    base = settings.get("base_model_name_or_path")
    if not base or folder in adapters:
        raise InputError(f"model.name: {folder / _ADAPTER} does not name a base model.")
    return locate(base, with_weights, settings.get("revision"), (folder, *adapters))


def _is_adapter(folder: Path) -> bool:
    return (folder / _ADAPTER).exists() and not any(folder.glob(_WEIGHTS[0]))


def _has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*")) or any(folder.glob("vocab*"))


def _weight_files(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHTS)), [])


def _listed_shards(weights: list[Path]) -> list[Path]:
    """What the index beside these files lists, which may be more, such as `mtp.safetensors`."""
    if not weights:
        return []
    folder = weights[0].parent
    stem = "model" if weights[0].suffix == ".safetensors" else "pytorch_model"
    index = folder / f"{stem}{weights[0].suffix}.index.json"
    if not index.exists():
        return []
    return [folder / name for name in sorted(set(files.read_json(index)["weight_map"].values()))]


def _what_is_missing(folder: Path, with_weights: bool) -> str | None:
    if not ((folder / _CONFIG).exists() or _is_adapter(folder)):
        return _CONFIG
    if not (weights := _weight_files(folder)) and with_weights:
        return "weights (model.safetensors)"
    for shard in _listed_shards(weights) if with_weights else ():
        if not shard.exists():
            return shard.name
    return None if _has_tokenizer(folder) or _is_adapter(folder) else "tokenizer (tokenizer.json)"


def _fetch(name: str, with_weights: bool, revision: str | None) -> Path:
    try:
        for cached in (
            try_to_load_from_cache(name, file, revision=revision) for file in (_CONFIG, _ADAPTER)
        ):
            if isinstance(cached, str) and not _what_is_missing(Path(cached).parent, with_weights):
                return Path(cached).parent
        # snapshot_download asks for the repository's tree, which not every mirror of the hub has.
        names = [
            f.rfilename
            for f in model_info(name, revision=revision).siblings or ()
            if "/" not in f.rfilename.removeprefix(_TEMPLATES) and not f.rfilename.endswith(LOGS)
        ]
        small = [file for pattern in SMALL_FILES for file in matching(names, pattern)]
        weights = next(filter(None, (matching(names, pattern) for pattern in _WEIGHTS)), [])
        download = partial(hf_hub_download, name, revision=revision)
        with ThreadPoolExecutor(8) as threads:
            paths = threads.map(download, small + weights if with_weights else small)
            folder = min(Path(path).parent for path in paths)
            shards = _listed_shards(_weight_files(folder)) if with_weights else []
            list(threads.map(download, [shard.name for shard in shards if not shard.exists()]))
        for licence in (file for pattern in LICENCES for file in matching(names, pattern)):
            # Some mirrors list these, but lack them.
            with suppress(OSError):
                download(licence)
        return folder
    # The hub's client raises its own errors, its HTTP library's and the system's.
    except Exception as error:
        raise InputError(
            f"model.name: {name} is not a folder, and the Hugging Face hub did not provide it "
            f"({first_line(error)})"
        ) from None
