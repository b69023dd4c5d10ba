"""Writes the trained model as `from_pretrained` loads it."""

import hashlib
import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoConfig, GenerationConfig

from rankshift.config import Config
from rankshift.models.module import Model
from rankshift.models.tokenizer import Tokenizer
from rankshift.storage import files


def export(
    config: Config, model: Model, tokenizer: Tokenizer, to: Path, beside: Path | None
) -> str:
    """Spends the model, and returns its SHA-256. An adapter that is merged also goes `beside`."""
    merged = config.lora.export == "merged"

    def write(path: Path, save: Callable[[Path], None]) -> None:
        with files.writing(path):
            save(files.partial_path(path))
            tokenizer.backend.save_pretrained(files.partial_path(path))
            files.commit(path)

    if model.adapter and (place := beside if merged else to):
        write(place, model.adapter.save)
    if model.adapter and merged:
        model.adapter.merge()
    if merged or not model.adapter:
        write(to, partial(_save, model.module, model.folder))
    return _sha256(to)


def _save(module: Any, source: Path, folder: Path) -> None:
    # transformers loads generation settings that it then refuses to save. They stay as they came.
    settings, module.generation_config = module.generation_config, GenerationConfig()
    module.save_pretrained(folder)
    settings.to_json_file(folder / "generation_config.json")
    if (original := AutoConfig.from_pretrained(source)).get_text_config() is not original:
        _add_the_rest(source, folder)


def _add_the_rest(source: Path, folder: Path) -> None:
    """Of a multimodal checkpoint only the text part was loaded. The rest goes out as it came."""
    for path in (source / "config.json", *source.glob("*processor*.json")):
        shutil.copyfile(path, folder / path.name)
    saved = _files_by_tensor(folder)
    rest = {name: path for name, path in _files_by_tensor(source).items() if name not in saved}
    if not rest or rest.keys() >= _files_by_tensor(source).keys():
        return
    tensors = {name: safe_open(path, "pt").get_tensor(name) for name, path in rest.items()}
    save_file(tensors, folder / "model-untrained.safetensors", {"format": "pt"})
    # Under that name transformers would read it alone.
    with suppress(FileNotFoundError):
        (folder / "model.safetensors").rename(folder / "model-trained.safetensors")
    places = {name: path.name for name, path in _files_by_tensor(folder).items()}
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _files_by_tensor(folder: Path) -> dict[str, Path]:
    shards = {path: safe_open(path, "pt") for path in folder.glob("*.safetensors")}
    return {name: path for path, shard in shards.items() for name in shard.keys()}  # noqa: SIM118


def _sha256(folder: Path) -> str:
    digest = hashlib.sha256()
    for name, path in sorted(_files_by_tensor(folder).items()):
        digest.update(name.encode())
        values = safe_open(path, "pt").get_tensor(name)
        digest.update(values.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
