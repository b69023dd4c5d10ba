"""Writes the trained model as `from_pretrained` loads it."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import GenerationConfig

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
        write(to, partial(_save, model.module))
    return _sha256(to)


def _save(module: Any, folder: Path) -> None:
    # transformers loads generation settings that it then refuses to save. They stay as they came.
    settings, module.generation_config = module.generation_config, GenerationConfig()
    module.save_pretrained(folder)
    settings.to_json_file(folder / "generation_config.json")


def _sha256(folder: Path) -> str:
    shards = [safe_open(path, "pt") for path in folder.glob("*.safetensors")]
    shard_of = {name: shard for shard in shards for name in shard.keys()}  # noqa: SIM118
    digest = hashlib.sha256()
    for name in sorted(shard_of):
        digest.update(name.encode())
        digest.update(shard_of[name].get_tensor(name).flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
