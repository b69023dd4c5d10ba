"""Kernels that only a GPU has, with the results and the saved tensors that they have there."""

import warnings
from functools import cache
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

FLASH_DTYPES = {torch.float16, torch.bfloat16}


@torch.library.custom_op("standin::rms_norm", mutates_args=())
def rms_norm(inputs: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    scale = (inputs.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (inputs * scale * weight).to(inputs.dtype), scale


@torch.library.custom_op("standin::rms_norm_backward", mutates_args=())
def _rms_norm_backward(
    gradient: Tensor, inputs: Tensor, weight: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor]:
    normed, weighted = inputs * scale, gradient.float() * weight
    of_inputs = scale * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
    return of_inputs.to(inputs.dtype), (gradient * normed).flatten(0, -2).sum(0).to(weight.dtype)


rms_norm.register_autograd(
    lambda ctx, gradient, _: (*_rms_norm_backward(gradient, *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2], output[1]),
)


def _sequences(query, key, value, query_starts, key_starts, max_q, max_k, is_causal):
    """Each one's two spans, and its tensors as the CPU's own flash kernel takes them."""
    if query.dtype not in FLASH_DTYPES or query.shape[2] % 8 or query.shape[2] > 256:
        raise RuntimeError("FlashAttention takes fp16 and bf16, and heads of 8, 16, ... 256")
    assert is_causal and query_starts.dtype == key_starts.dtype == torch.int32
    assert (query_starts[-1], key_starts[-1]) == (len(query), len(key))
    assert query.stride(2) == key.stride(2) == value.stride(2) == 1
    spans = ([slice(*ends) for ends in pairwise(t.tolist())] for t in (query_starts, key_starts))
    for rows, keys in zip(*spans, strict=True):
        count, length = rows.stop - rows.start, keys.stop - keys.start
        assert 0 < count <= min(max_q, length) and length <= max_k

        def pad(tensor, before=length - count):
            """The last query stands beside the last key."""
            return F.pad(tensor.float(), (0, 0, 0, 0, before, 0)).transpose(0, 1)[None]

        yield rows, keys, pad, (pad(query[rows]), pad(key[keys], 0), pad(value[keys], 0))


def _on_cpu(tensors, scale):
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        *tensors, is_causal=True, scale=scale
    )


def _flash(
    query, key, value, starts, key_starts, max_q, max_k, _, is_causal, __, scale=None, **___
):
    output = torch.empty_like(query)
    shape = starts, key_starts, max_q, max_k, is_causal
    for rows, _, _, tensors in _sequences(query, key, value, *shape):
        output[rows] = _on_cpu(tensors, scale)[0][0].transpose(0, 1)[rows.start - rows.stop :]
    return output, torch.empty(query.shape[1], len(query)), *(torch.empty(0) for _ in range(3))


def _flash_backward(gradient, query, key, value, _, __, *rest, scale=None, **___):
    results = [torch.empty_like(tensor) for tensor in (query, key, value)]
    for rows, keys, pad, tensors in _sequences(query, key, value, *rest[:4], rest[5]):
        parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            pad(gradient[rows]), *tensors, *_on_cpu(tensors, scale), 0.0, True, scale=scale
        )
        for result, span, part in zip(results, (rows, keys, keys), parts, strict=True):
            result[span] = part[0].transpose(0, 1)[span.start - span.stop :]
    return tuple(results)


def _with_log_sums(query, key, value, mask, wants_log_sums, *_, scale=None):
    """CUDA's kernel pads each head's sums to a multiple of 32."""
    assert mask.shape == (*query.shape[:3], key.shape[2])
    assert mask.stride(3) == 1 and not any(stride % 8 for stride in mask.stride()[:3])
    scores = query.float() @ key.float().mT * scale + mask
    log_sums = F.pad(scores.logsumexp(-1), (0, -query.shape[2] % 32), value=torch.inf)
    output = (scores.softmax(-1) @ value.float()).to(query.dtype)
    return output, log_sums, torch.empty(0), torch.empty(0)


def _histogram(values, bins=100, min=0, max=0):
    """CUDA's also counts whole numbers."""
    return torch.histc(values.double(), bins, min, max, out=torch.empty(bins).double()).to(values)


@cache
def register():
    """They lie below `varlen_attn`, whose own code runs as it does on a GPU."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _flash, "CPU")
    library.impl("_flash_attention_backward", _flash_backward, "CPU")
    library.impl("_scaled_dot_product_efficient_attention", _with_log_sums, "CPU")
    with warnings.catch_warnings(action="ignore"):
        library.impl("histc", _histogram, "CPU")
    return library
