"""Finds a model's files, fetching them once, so that no rank ever asks the hub."""

import json
from concurrent.futures import ThreadPoolExecutor
from fnmatch import filter as matching
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache
from safetensors import SafetensorError, safe_open

from rankshift.errors import InputError, first_line

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt")


def locate(name: str, with_weights: bool = True) -> Path:
    """The folder that holds the model `name`: itself, or a snapshot in the hub's cache."""
    folder = Path(name) if Path(name).is_absolute() else _fetch(name, with_weights)
    if not folder.is_dir():
        raise InputError(f"model.name: there is no folder {folder}.")
    if lack := _what_is_missing(folder, with_weights):
        raise InputError(f"model.name: {name} has no {lack}.")
    for path in folder.glob(_WEIGHTS[0]):
        try:
            safe_open(path, "numpy")
        except SafetensorError as error:
            raise InputError(f"model.name: {path} is damaged: {error}.") from None
    return folder


def model_files(folder: Path) -> list[Path]:
    """The files that decide what the model computes."""
    small = {path for pattern in _SMALL_FILES for path in folder.glob(pattern)}
    return sorted(small) + _weight_files(folder)


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(_WEIGHTS[0])) or sorted(folder.glob(_WEIGHTS[1]))


def _what_is_missing(folder: Path, with_weights: bool) -> str | None:
    if not (folder / "config.json").exists():
        return "config.json"
    if not (weights := _weight_files(folder)) and with_weights:
        return "weights (model.safetensors)"
    for index in folder.glob(f"*{weights[0].suffix}.index.json") if with_weights else ():
        for shard in json.loads(index.read_bytes())["weight_map"].values():
            if not (folder / shard).exists():
                return shard
    if not any(folder.glob("tokenizer*")) and not any(folder.glob("vocab*")):
        return "tokenizer (tokenizer.json)"
    return None


def _fetch(name: str, with_weights: bool) -> Path:
    try:
        cached = try_to_load_from_cache(name, "config.json")
        if isinstance(cached, str) and not _what_is_missing(Path(cached).parent, with_weights):
            return Path(cached).parent
        # snapshot_download asks for the repository's tree, which not every mirror of the hub has.
        names = [f.rfilename for f in model_info(name).siblings or () if "/" not in f.rfilename]
        small = [file for pattern in _SMALL_FILES for file in matching(names, pattern)]
        weights = matching(names, _WEIGHTS[0]) or matching(names, _WEIGHTS[1])
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(partial(hf_hub_download, name), small + weights * with_weights))
        return Path(hf_hub_download(name, "config.json")).parent
    # The hub's client raises its own errors, its HTTP library's and the system's.
    except Exception as error:
        raise InputError(
            f"model.name: {name} is not a folder, and the Hugging Face hub did not provide it "
            f"({first_line(error)})"
        ) from None
