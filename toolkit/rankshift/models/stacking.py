"""Joins LoRA adapters that were trained one over another into one, whose rank is their sum."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from rankshift.models.files import read_tensors
from rankshift.models.lora import is_linear
from rankshift.storage import files

SETTINGS = "adapter_config.json"
_PREFIX = "base_model.model."
_A = ".lora_A.weight"
_B = ".lora_B.weight"
# With any of these, an adapter does more than add B times A at one scale.
_VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication")
_SCALES = ("rank_pattern", "alpha_pattern")


def can_join(adapters: Sequence[Path], module: Any) -> bool:
    """Whether each adapter is plain LoRA, on linear layers inside the module."""
    head = module.get_output_embeddings()
    joinable = set()
    for name, layer in module.named_modules():
        if is_linear(layer) and layer is not head:
            stem = _PREFIX + name.removesuffix(".base_layer")
            joinable |= {stem + _A, stem + _B}
    for adapter in adapters:
        settings = files.read_json(adapter / SETTINGS)
        # Other starts, such as PiSSA's, change the base as the adapter is loaded.
        keeps_base = settings.get("init_lora_weights", True) in (True, False, "gaussian", "eva")
        is_variant = any(map(settings.get, _VARIANTS + _SCALES))
        if is_variant or not keeps_base or not read_tensors(adapter).keys() <= joinable:
            return False
    return True


def join(folder: Path, earlier: Sequence[Path]) -> None:
    """Add the earlier adapters to the one in `folder`, whose own values stay as they are."""
    parts = [(files.read_json(each / SETTINGS), read_tensors(each)) for each in (folder, *earlier)]
    settings, own = parts[0]
    shapes = {name: tensor.shape for _, tensors in parts for name, tensor in tensors.items()}
    layers = sorted(name.removesuffix(_A) for name in shapes if name.endswith(_A))
    joined = {}
    for layer in layers:
        inputs = shapes[layer + _A][1]
        outputs = shapes[layer + _B][0]
        every_a = []
        every_b = []
        for part, tensors in parts:
            a = tensors.get(layer + _A, torch.zeros(part["r"], inputs))
            b = tensors.get(layer + _B, torch.zeros(outputs, part["r"]))
            every_a.append(a.float())
            every_b.append(b.float() * (_scale(part) / _scale(settings)))
        joined[layer + _A] = torch.cat(every_a)
        joined[layer + _B] = torch.cat(every_b, dim=1)
    rank = sum(part["r"] for part, _ in parts)
    settings |= {"r": rank, "lora_alpha": _scale(settings) * rank}
    if joined.keys() != own.keys():
        settings["target_modules"] = [layer.removeprefix(_PREFIX) for layer in layers]
        # An earlier adapter may have trained a vision tower that this one has left out.
        settings["exclude_modules"] = None
    # The old file is mapped, so the new one must not be written over it.
    (folder / "adapter_model.safetensors").unlink()
    save_file(joined, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / SETTINGS).write_text(json.dumps(settings, indent=2, sort_keys=True))


def _scale(settings: dict[str, Any]) -> float:
    exponent = 0.5 if settings.get("use_rslora") else 1
    return settings["lora_alpha"] / settings["r"] ** exponent
