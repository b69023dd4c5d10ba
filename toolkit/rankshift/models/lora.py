"""LoRA through peft, tested with version 0.22."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from rankshift.config import Config
from rankshift.errors import InputError, first_line
from rankshift.models.lora_layers import add_before_rounding
from rankshift.models.rounding import rounded
from rankshift.models.routing import expert_blocks
from rankshift.models.vision import frozen_tower

_NAME = "default"


class Adapter:
    """Puts LoRA layers into a module, and leaves only them trainable."""

    def __init__(self, module: Any, config: Config) -> None:
        import peft  # it takes a second to import

        lora = config.lora
        assert lora.rank
        head = module.get_output_embeddings()
        tower = frozen_tower(module, config)
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=lora.rank,
            lora_alpha=lora.rank if lora.alpha == "auto" else lora.alpha,
            target_modules=_target_modules(module, lora.targets),
            exclude_modules="|".join(rf"{re.escape(name)}\..*" for name in tower) or None,
        )
        # Every rank must start from the same adapter, and it must follow from the run's seed.
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(config.seed % 2**63)
            try:
                self._peft: Any = peft.get_peft_model(
                    module, settings, autocast_adapter_dtype=False
                )
            except ValueError as error:
                raise InputError(f"lora.targets: {first_line(error)}") from None
        module.eval()
        self._layers = {
            name: layer for name, layer in module.named_modules() if hasattr(layer, "lora_A")
        }
        for name, layer in self._layers.items():
            if layer.base_layer is head or not is_linear(layer.base_layer):
                raise InputError(f"lora.targets: {name} is not a linear layer inside the model.")
            if layer.base_layer.weight.dtype == torch.bfloat16:
                add_before_rounding(layer, _NAME)

    def merged(
        self, name: str, base: torch.Tensor, adapter: dict[str, torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        """Return the parameter `base` with the adapter added. `name` is its name without LoRA."""
        owner, _, kind = name.rpartition(".")
        if kind != "weight" or owner not in self._layers:
            return base
        layer = self._layers[owner]
        a = adapter[f"{owner}.lora_A.{_NAME}.weight"].to(device).float()
        b = adapter[f"{owner}.lora_B.{_NAME}.weight"].to(device).float()
        change = (b @ a).mul_(layer.scaling[_NAME])
        exact = base.to(device) + (change.t() if layer.fan_in_fan_out else change)
        del change
        return rounded(exact, base.dtype, name)

    def save(self, folder: Path, base: str, revision: str | None) -> None:
        """Write the adapter for peft, over the model that `base` and `revision` name."""
        settings = self._peft.peft_config[_NAME]
        settings.base_model_name_or_path = base
        settings.revision = revision
        # Left to decide about the embeddings, peft would ask the hub.
        self._peft.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)

    @contextmanager
    def taken_out(self) -> Iterator[None]:
        """Give the module its layers without LoRA back, for the length of the block."""
        module = self._peft.get_base_model()
        for name, layer in self._layers.items():
            module.set_submodule(name, layer.base_layer)
        yield
        for name, layer in self._layers.items():
            module.set_submodule(name, layer)

    def merge(self) -> None:
        """Add the adapter to the module's own weights, in place, and take its layers out."""
        _merge(self._peft)


def _target_modules(module: Any, targets: list[str]) -> Any:
    """Check `lora.targets`, and return them as peft must be given them."""
    head = module.get_output_embeddings()
    linear = [
        name for name, layer in module.named_modules() if is_linear(layer) and layer is not head
    ]
    short_names = {name.rpartition(".")[2] for name in linear}
    has_experts = bool(expert_blocks(module))
    if targets == ["all-linear"]:
        if not has_experts:
            return "all-linear"
        # peft takes these three names to mean the experts' and routers' own tensors, anywhere.
        return sorted(short_names - {"gate_proj", "up_proj", "down_proj"})
    for target in targets:
        # peft passes over a target that matches nothing.
        if not any(f".{name}".endswith(f".{target}") for name in linear):
            raise InputError(
                f"lora.targets: {target} is not a linear layer inside the model. "
                f"Those are {', '.join(sorted(short_names))}."
            )
    return sorted(targets) if has_experts else targets


def merged_with(module: Any, adapter: Path) -> Any:
    """Return the module with the adapter in this folder merged into its weights."""
    return _merge(_adapted(module, adapter)).requires_grad_()


def merges(
    module: Any, adapter: Path
) -> list[tuple[torch.nn.Parameter, Callable[[torch.Tensor], torch.Tensor]]]:
    """List the matrices that a plain LoRA adapter changes, each with the function that does it."""
    adapted = _adapted(module, adapter)
    found: list[Any] = []
    for owner, layer in module.named_modules():
        if hasattr(layer, "lora_A"):
            layer.lora_A.float()
            layer.lora_B.float()
            found.append((layer.base_layer.weight, partial(_merged_matrix, owner, layer)))
    adapted.unload().requires_grad_()
    return found


def _merged_matrix(owner: str, layer: Any, values: torch.Tensor) -> torch.Tensor:
    """Return these values with a layer's adapter added as `_merge` adds it."""
    weight = layer.base_layer.weight
    held = weight.data
    weight.data = values.to(torch.float32, copy=True)
    layer.merge()
    exact = weight.data
    weight.data = held
    layer.merged_adapters.clear()
    return rounded(exact, values.dtype, f"{owner}.weight")


def _adapted(module: Any, adapter: Path) -> Any:
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        return peft.PeftModel.from_pretrained(module, str(adapter), torch_device="cpu")


def _merge(adapted: Any) -> Any:
    """Merge one layer at a time in float32, and put the result back where the weights lay.

    peft would round each sum to the nearest bfloat16, and so lose most of a small change.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer

    for owner, layer in adapted.get_base_model().named_modules():
        if not isinstance(layer, BaseTunerLayer) or layer.merged:
            continue
        places = {name: each.data for name, each in layer.get_base_layer().named_parameters()}
        for parameter in layer.parameters():
            parameter.data = parameter.data.float()
        layer.merge()
        for name, parameter in layer.get_base_layer().named_parameters():
            place = places[name]
            place.copy_(rounded(parameter.data, place.dtype, f"{owner}.{name}"))
            parameter.data = place
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*already merged|Already following adapters")
        return adapted.merge_and_unload()


def plain_name(name: str) -> str:
    """Return what a parameter of the model was called before LoRA wrapped its layer."""
    return name.replace(".base_layer.", ".")


def is_linear(layer: torch.nn.Module) -> bool:
    return isinstance(layer, torch.nn.Linear | Conv1D)
