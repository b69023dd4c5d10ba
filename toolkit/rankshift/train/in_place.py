"""Adds the largest gradients straight to their sum, where the two have one dtype.

Autograd would make a tensor of each weight's size for every micro-batch, only to add and drop it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rankshift.device import products


def skip_dense_gradients(module: torch.nn.Module, sum_of: Callable[[str], torch.Tensor]) -> None:
    """Make linear layers leave no `weight.grad`, and embeddings a sparse one."""
    names: dict[torch.Tensor, str] = {
        parameter: name for name, parameter in module.named_parameters()
    }
    for layer in module.modules():
        if not any(own.requires_grad for own in layer.parameters(recurse=False)):
            continue
        if type(layer) is torch.nn.Embedding:
            layer.sparse = True
        elif type(layer) is torch.nn.Linear:
            total = partial(sum_of, names[layer.weight])
            layer.forward = partial(_linear, layer, layer.forward, total)  # type: ignore[method-assign]


def _linear(
    layer: torch.nn.Linear, forward: Callable[..., Any], total: Callable[[], Any], inputs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(inputs)
    return _Linear.apply(inputs, layer.weight, layer.bias, total)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Any, weight: Any, bias: Any, total: Callable[[], Any]) -> Any:
        ctx.save_for_backward(inputs, weight)
        ctx.total = total
        return products.linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, None, Any, None]:
        inputs, weight = ctx.saved_tensors
        rows = gradient.reshape(-1, len(weight))
        products.add_product(ctx.total(), rows.t(), inputs.reshape(-1, weight.shape[1]))
        inputs_gradient = products.linear(gradient, weight.t()) if ctx.needs_input_grad[0] else None
        bias_gradient = rows.sum(0) if ctx.needs_input_grad[2] else None
        return inputs_gradient, None, bias_gradient, None
