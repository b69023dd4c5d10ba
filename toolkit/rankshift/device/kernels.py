"""The kernels that suit one device and not the other."""

import logging
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn

from rankshift.errors import first_line

log = logging.getLogger("rankshift")

# transformers spells these out in seven kernels, which keep fp32 copies for the backward pass.
_PLAIN_RMS_NORMS = {"LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm"}


def tune_for_cpu(layer: Any) -> None:
    if type(layer) is torch.nn.Linear and min(layer.weight.shape) >= 512:
        layer.forward = partial(_linear_on_cpu, layer)  # type: ignore[method-assign]


def is_plain_rms_norm(layer: Any) -> bool:
    return type(layer).__name__ in _PLAIN_RMS_NORMS


def tune_for_gpu(layer: Any) -> None:
    if is_plain_rms_norm(layer):
        layer.forward = partial(_fused_rms_norm, layer)


def _linear_on_cpu(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    """MKL repacks its right operand at each call, which few rows cannot repay. So swap the two."""
    rows = inputs.shape[:-1].numel()
    if torch.is_grad_enabled() or not 6 <= rows <= 48:
        return F.linear(inputs, layer.weight, layer.bias)
    outputs = torch.mm(layer.weight, inputs.reshape(rows, -1).t().contiguous()).t()
    outputs = outputs if layer.bias is None else outputs.add_(layer.bias)
    return outputs.view(*inputs.shape[:-1], -1)


def _fused_rms_norm(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(inputs, inputs.shape[-1:], layer.weight, layer.variance_epsilon)


def flash(query: torch.Tensor, key: torch.Tensor, *rest: Any, scale: float) -> Any:
    """Causal attention over packed sequences, each with its last query beside its last key.

    The arguments are those of `varlen_attn`.
    """
    shares_keys = query.shape[1] != key.shape[1]
    return varlen_attn(query, key, *rest, scale=scale, window_size=(-1, 0), enable_gqa=shares_keys)


@cache
def flash_works(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Try it, since some GPUs and head sizes lack it, and torch does not promise the alignment."""
    # All scores are equal, so a query's result is the mean of the values that it sees.
    query, key, value = (
        torch.tensor(rows, dtype=dtype, device=device).view(-1, 1, 1).repeat(1, heads, head_size)
        for rows, heads in (([0, 0], 2), ([0, 0, 0], 1), ([0, 2, 4], 1))
    )
    starts = (torch.tensor([0, n], dtype=torch.int32, device=device) for n in (2, 3))
    try:
        means = flash(query, key, value, *starts, 2, 3, scale=1.0)[:, -1, 0].round().tolist()
        problem = None if means == [1, 2] else "it aligns its causal mask in another way"
    except RuntimeError as error:
        problem = first_line(error)
    if problem:
        log.warning("training goes without the flash kernel, and will be slower: %s", problem)
    return not problem
