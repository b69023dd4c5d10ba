"""The kernels that suit one device and not the other."""

import importlib.util
import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn

from rankshift.errors import first_line
from rankshift.printing import log

# transformers spells these out in seven kernels, which keep fp32 copies for the backward pass.
# The memory plan knows the layers of the first families closely.
_LIKE_LLAMA = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe")
FUSED_FAMILIES = (
    *_LIKE_LLAMA,
    *("Apertus", "DeepseekV2", "DeepseekV3", "Glm4", "Glm4Moe", "Ministral3", "Mixtral"),
    *("Olmo2", "Olmoe", "Phi3", "Qwen2Moe", "SeedOss", "SmolLM3"),
)
# torch 2.11 has no such switch. There the kernel lets query heads share a key head unasked.
_HAS_GQA_SWITCH = "enable_gqa" in inspect.signature(varlen_attn).parameters
HIDDEN = -1e9
"""A mask's value where infinity will not do."""
# FlashAttention 3's module. torch has a switch for it, which we leave off: it would also reach each
# SDPA call of the process, at head sizes that were not tried and that many builds leave out.
_FLASH_3 = "flash_attn_interface"
# The dtypes and head sizes at which it has passed its trial.
_flash_3_takes: set[tuple[torch.dtype, int]] = set()


def tune_for_cpu(layer: Any) -> None:
    if type(layer) is torch.nn.Linear and min(layer.weight.shape) >= 512:
        layer.forward = partial(_linear_on_cpu, layer)  # type: ignore[method-assign]


def is_plain_rms_norm(layer: Any) -> bool:
    """Whether this is the norm of a family whose layers are built like Llama's."""
    return type(layer).__name__.removesuffix("RMSNorm") in _LIKE_LLAMA


def tune_for_gpu(layer: Any) -> None:
    if type(layer).__name__.removesuffix("RMSNorm") in FUSED_FAMILIES:
        layer.forward = partial(_fused_rms_norm, layer)


def _linear_on_cpu(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    """Apply a linear layer, with the operands swapped where the rows are few.

    MKL repacks its right operand at each call, which few rows cannot repay.
    """
    rows = inputs.shape[:-1].numel()
    if torch.is_grad_enabled() or not 6 <= rows <= 48:
        return F.linear(inputs, layer.weight, layer.bias)
    outputs = torch.mm(layer.weight, inputs.reshape(rows, -1).t().contiguous()).t()
    if layer.bias is not None:
        outputs.add_(layer.bias)
    return outputs.view(*inputs.shape[:-1], -1)


def _fused_rms_norm(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(inputs, inputs.shape[-1:], layer.weight, layer.variance_epsilon)


def flash(query: torch.Tensor, key: torch.Tensor, *rest: Any, scale: float) -> Any:
    """Causal attention over packed sequences, each with its last query beside its last key.

    The arguments are those of `varlen_attn`. Where the bits must repeat, this is always torch's own
    kernel, so that they do not depend on whether FlashAttention 3 is installed.
    """
    is_tried = (query.dtype, query.shape[2]) in _flash_3_takes
    if is_tried and not torch.are_deterministic_algorithms_enabled():
        return _flash_3(query, key, *rest, scale=scale)
    return _torchs_flash(query, key, *rest, scale=scale)


def _flash_3(*arguments: Any, scale: float) -> Any:
    attend = importlib.import_module(_FLASH_3).flash_attn_varlen_func
    result = attend(*arguments, softmax_scale=scale, causal=True)
    # Its earlier versions also return each row's sum.
    return result[0] if isinstance(result, tuple) else result


def _torchs_flash(query: torch.Tensor, key: torch.Tensor, *rest: Any, scale: float) -> Any:
    options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0)}
    if _HAS_GQA_SWITCH:
        options["enable_gqa"] = query.shape[1] != key.shape[1]
    return varlen_attn(query, key, *rest, **options)


def attend_in_parts(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    scale: float,
    parts: int,
) -> torch.Tensor:
    """SDPA, where each query's keys come as so many rows of the batch, which run side by side.

    One block of a GPU would otherwise walk all of them. With several parts the mask must be finite,
    since it can hide the whole of one.
    """
    if parts == 1:
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    query = query[:, None].expand(-1, parts, -1, -1, -1).flatten(0, 1)
    # This is SDPA's own kernel for a mask. Only under this name does it give each part's weight.
    outputs, log_sums, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
        query, key, value, mask.expand(*query.shape[:3], -1), True, scale=scale
    )
    weights = log_sums[..., : query.shape[2], None].unflatten(0, (-1, parts)).softmax(dim=1)
    return (outputs.unflatten(0, (-1, parts)) * weights).sum(dim=1).to(query.dtype)


# Some GPUs and head sizes lack these kernels, and torch promises little about them. So each is
# tried once, with equal scores: a query's result is then the mean of the values that it sees.


@cache
def flash_works(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether `flash` can be called. This also finds out whether it may use FlashAttention 3."""

    def passes(kernel: Callable[..., torch.Tensor], otherwise: str) -> bool:
        trial = partial(_try_flash, kernel, device, dtype, head_size)
        return _gives(trial, [1, 2, 5, 5, 2], otherwise)

    if not passes(_torchs_flash, "training goes without the flash kernel"):
        return False
    if _suits_flash_3(device) and passes(_flash_3, "training goes without FlashAttention 3"):
        _flash_3_takes.add((dtype, head_size))
    return True


def _suits_flash_3(device: torch.device) -> bool:
    """It is faster only on Hopper. AMD's GPUs also report a capability of 9."""
    is_hopper = torch.cuda.get_device_capability(device)[0] == 9 and not torch.version.hip
    return is_hopper and importlib.util.find_spec(_FLASH_3) is not None


@torch.enable_grad()
def _try_flash(
    kernel: Callable[..., torch.Tensor], device: torch.device, dtype: torch.dtype, head_size: int
) -> torch.Tensor:
    """Return the results of two queries over three keys, and thrice the values' gradients."""

    def column(heads: int, *rows: int) -> torch.Tensor:
        values = torch.tensor(rows, dtype=dtype, device=device)
        return values.view(-1, 1, 1).repeat(1, heads, head_size).requires_grad_()

    query_starts = torch.tensor([0, 2], dtype=torch.int32, device=device)
    key_starts = torch.tensor([0, 3], dtype=torch.int32, device=device)
    query = column(2, 0, 0)
    key = column(1, 0, 0, 0)
    value = column(1, 0, 2, 4)
    output = kernel(query, key, value, query_starts, key_starts, 2, 3, scale=1.0)
    output.sum().backward()
    assert value.grad is not None
    return torch.cat([output[:, -1, 0], 3 * value.grad[:, 0, 0]])


@cache
def parts_work(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    def mean() -> torch.Tensor:
        """Attend with one query that sees a 0, three 8s, and nothing of the last part."""
        seen, values = torch.tensor([[1, 3, 0], [0, 8, 99]], device=device).view(2, 3, 1, 1, 1)
        is_hidden = torch.arange(16, device=device) >= seen
        mask = (HIDDEN * is_hidden).to(dtype)
        value = values.to(dtype).repeat(1, 1, 16, head_size)
        return attend_in_parts(0 * value[:1, :, :1], 0 * value, value, mask, 1.0, 3)[0, 0, :, 0]

    return _gives(mean, [6], "decoding cannot cut long rows of keys into parts")


def _gives(trial: Callable[[], torch.Tensor], expected: list[int], otherwise: str) -> bool:
    """Whether the trial gives the expected values. If not, warn with `otherwise`."""
    try:
        problem = None if trial().round().tolist() == expected else "its result is wrong"
    # Another version may also fail to load, lack the kernel's name, or take other arguments.
    except (RuntimeError, AttributeError, TypeError, ValueError, ImportError, OSError) as error:
        problem = first_line(error)
    if problem:
        log.warning(f"{otherwise}, and will be slower: {problem}")
    return not problem
