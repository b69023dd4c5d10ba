"""What a checkpoint holds beside the model that is trained. It goes out as it came in."""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from rankshift.models.files import LICENCES, LOGS, SMALL_FILES, ModelFiles, read_tensors
from rankshift.printing import log

# These describe other weights than the export's, or the run that made those.
_LEFT_OUT = ("*.index.json", "adapter_config.json", *(f"*{ending}" for ending in LOGS))
_OF_A_TOKENIZER = ("token*", "vocab*", "merges.txt", "*_tokens*.json", "*.model", "*.tiktoken")
# Older checkpoints hold these constants, which every reader now works out for itself.
_CONSTANTS = (".inv_freq", ".masked_bias", ".attn.bias", ".attention.bias", ".position_ids")


def copy_files(source: ModelFiles, folder: Path, has_new_template: bool) -> None:
    """Add the small files that `folder` lacks, such as a processor's, and the licence."""
    for origin in reversed([source.folder, *source.adapters]):
        left_out = [*_LEFT_OUT]
        if origin != source.tokenizer:
            left_out += _OF_A_TOKENIZER
        if has_new_template:
            # A processor would prefer its own to the one that the run used.
            left_out.append("chat_template.*")
        for path in origin.iterdir():
            is_small = path.is_file() and any(map(path.match, SMALL_FILES + LICENCES))
            is_wanted = is_small and not any(map(path.match, left_out))
            if is_wanted and not (folder / path.name).exists():
                shutil.copyfile(path, folder / path.name)


def tensors(module: Any, source: Path, saved: Collection[str]) -> dict[str, torch.Tensor]:
    """Return the tensors that the module has no place for: a vision tower, a speculative head.

    A tensor that it holds under another name must stay behind, or it could replace the trained one.
    """
    came_in = read_tensors(source)
    prefix = f"{module.base_model_prefix}."

    def short(name: str) -> str:
        """Drop the prefix, which some checkpoints leave out."""
        return name.removeprefix(prefix)

    # A tied tensor is in the state under each of its names, and saved under one.
    state = module.state_dict()
    held = {short(name) for name in [*saved, *state, *dict(module.named_buffers())]}
    rest = [name for name in came_in if short(name) not in held and not name.endswith(_CONSTANTS)]
    known = {short(name) for name in [*came_in, *_tied(state)]}
    is_renamed = any(short(name) not in known for name in saved)
    if rest and is_renamed:
        log.warning(
            f"transformers renames the tensors of {source}, so it cannot be told which of them "
            "are not a part of the model. The export holds the model's own alone."
        )
        return {}
    # safetensors refuses views of one storage, which a `.bin` file may hold.
    return {name: came_in[name].clone(memory_format=torch.contiguous_format) for name in rest}


def _tied(state: dict[str, torch.Tensor]) -> list[str]:
    places = [tensor.data_ptr() for tensor in state.values()]
    return [name for name, tensor in state.items() if places.count(tensor.data_ptr()) > 1]
