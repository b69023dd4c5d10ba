"""Gives vLLM a version's weights as a checkpoint has them, one layer at a time.

Only `vllm_engine.py` may import this, since it sets the variables that vLLM reads at its import.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from rankshift.engines.vllm_check import common_name, stored_columns
from rankshift.models.module import Model
from rankshift.models.weights import Weights


def as_in_a_checkpoint(
    model: Model, weights: Weights, served: Any, columns: dict[str, torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the weights under a checkpoint's names, and fill `columns` for the check.

    Of most matrices a rank takes one contiguous part, which vLLM copies from the pinned store.
    Stacked experts, and matrices that are split by their inputs, would be rearranged by the CPU
    in memory that is not pinned. So those go to the device whole, and are cut there.
    """
    module = model.module
    # Some values that transformers never trains, such as a router's bias, are vLLM's weights.
    buffers = dict(module.named_buffers())
    saved = {name: buffers[name] for name in module.state_dict() if name in buffers}
    if saved:
        yield from revert_weight_conversion(module, saved).items()
    split_by_input = {
        common_name(f"{name}.weight")
        for name, layer in served.named_modules()
        if isinstance(layer, RowParallelLinear) and layer.tp_size > 1
    }
    queues = [get_layerwise_info(layer) for layer in served.modules()]
    for _, layer in groupby(model.whole(weights), _layer_number):
        tensors = {}
        for name, tensor in layer:
            columns |= stored_columns(module, name, tensor)
            is_rearranged = tensor.dim() > 2 or common_name(name) in split_by_input
            tensors[name] = _upload(tensor, model.device.torch) if is_rearranged else tensor
        tensors = revert_weight_conversion(module, tensors)
        yield from ((_with_published_tower(name, served), each) for name, each in tensors.items())
        _move_waiting_to_host(queues)


def _with_published_tower(name: str, served: Any) -> str:
    """Put back a level of Gemma 3's tower, which transformers 5.19 drops and vLLM 0.32 has."""
    if not hasattr(getattr(served, "vision_tower", None), "vision_model"):
        return name
    return re.sub(r"\bvision_tower\.(?!vision_model\.)", "vision_tower.vision_model.", name)


def _layer_number(parameter: tuple[str, torch.Tensor]) -> str | None:
    found = re.search(r"\.\d+\.", parameter[0])
    return found[0] if found else None


def _upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    # The check at the end of a load waits for the device, and until then the store stands still.
    return tensor.to(device, non_blocking=True)


def _move_waiting_to_host(queues: list[Any]) -> None:
    """Take off the device what vLLM has been given and has not used yet.

    A layer that it has padded never looks complete, and keeps its tensors to the end of the load.
    With padded experts that would be nearly the whole model.
    """
    for queue in queues:
        for _, call in queue.loaded_weights:
            for name, value in call.arguments.items():
                if isinstance(value, torch.Tensor) and not value.is_meta:
                    call.arguments[name] = value.cpu()
