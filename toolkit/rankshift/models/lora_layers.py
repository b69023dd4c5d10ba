"""Applies an adapter in bfloat16 without losing it.

peft adds the adapter's output to the layer's, which is already rounded. Where it is less than half
the gap to the next bfloat16 value, as it is early in a run, the sum rounds back and it is gone.
Here it joins the matrix product's own float32 sum, which is then rounded once.
"""

from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D


def add_before_rounding(layer: Any, adapter: str) -> None:
    """Change one of peft's LoRA layers, unless the layer inside computes in a way of its own."""
    inner = layer.base_layer
    if type(inner) not in (torch.nn.Linear, Conv1D):
        return
    # ZeRO-3 gathers a weight only while its own layer is being called, so that layer does the sum.
    inner.__class__ = _Linear if type(inner) is torch.nn.Linear else _Conv1D
    vars(inner).pop("forward", None)
    layer.forward = partial(_forward, layer, adapter)


def _forward(layer: Any, adapter: str, inputs: torch.Tensor) -> torch.Tensor:
    change = layer.lora_B[adapter](layer.lora_A[adapter](inputs)) * layer.scaling[adapter]
    return layer.base_layer(inputs, change)


class _Linear(torch.nn.Linear):
    def forward(self, inputs: torch.Tensor, change: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return _with_change(self, inputs, change, is_by_output=True)


class _Conv1D(Conv1D):
    def forward(self, inputs: torch.Tensor, change: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return _with_change(self, inputs, change, is_by_output=False)


def _with_change(
    layer: Any, inputs: torch.Tensor, change: torch.Tensor, is_by_output: bool
) -> torch.Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs = _Product.apply(rows, change.reshape(len(rows), -1), layer.weight, is_by_output)
    # Added to the change instead, a bias would round it away.
    if layer.bias is not None:
        outputs = outputs + layer.bias
    return outputs.view(change.shape)


class _Product(torch.autograd.Function):
    """The product of the rows and a frozen weight, plus the change.

    Autograd's own would save a view of that weight, and so keep it gathered in ZeRO-3.
    """

    @staticmethod
    def forward(ctx: Any, rows: Any, change: Any, weight: Any, is_by_output: bool) -> Any:
        ctx.save_for_backward(weight)
        ctx.is_by_output = is_by_output
        return torch.addmm(change, rows, weight.t() if is_by_output else weight)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, Any, None, None]:
        (weight,) = ctx.saved_tensors
        rows_gradient = None
        if ctx.needs_input_grad[0]:
            rows_gradient = gradient @ (weight if ctx.is_by_output else weight.t())
        return rows_gradient, gradient, None, None
