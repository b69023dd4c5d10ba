"""Runs a frozen model from its slot in the weight store, with one layer at a time on the device.

So a rank needs no room for the model, and no change of role.
"""

from functools import partial
from typing import Any

import torch

from rankshift.models.loading import layers
from rankshift.models.module import Model
from rankshift.models.weights import Weights


def stream(model: Model, weights: Weights) -> None:
    model.view(weights)
    # Else each layer would keep its keys and values.
    model.module.config.use_cache = False
    device = model.device.torch
    for buffer in model.module.buffers():
        buffer.data = buffer.to(device)
    for layer, parameters in layers(model.module):
        at_rest = [(parameter, parameter.data) for parameter in parameters]
        layer.register_forward_pre_hook(partial(_place, at_rest, device))
        layer.register_forward_hook(partial(_place, at_rest, torch.device("cpu")))


def _place(at_rest: list[tuple[Any, torch.Tensor]], device: torch.device, *_: Any) -> None:
    for parameter, view in at_rest:
        parameter.data = view.to(device, non_blocking=True)
