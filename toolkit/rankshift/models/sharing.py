"""The fast path: a packed sequence in which a group's samples share their prompt.

It needs a model whose tokens meet only in plain causal attention, and whose logits are a linear
head's. The config rules most others out, and a trial against the plain path decides.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

_NAME, _TRIAL_LAYERS, _TRIAL_TOKENS = "rankshift", 4, 8
# The two paths multiply the same shapes, so only attention's own rounding may differ.
_TOLERANCES = {4: 1e-4, 2: 0.03}
_UNSUPPORTED = ("softcap", "s_aux", "position_bias", "indices")


class Attention(Protocol):
    """Decides which tokens of a packed sequence see which."""

    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """Attend. Arguments and result have the shape (tokens, heads, head size)."""


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attention over one sequence of (tokens, heads, head size). Causal when there is no mask."""
    if (copies := query.shape[1] // key.shape[1]) > 1:
        key, value = (t.unsqueeze(2).expand(-1, -1, copies, -1).flatten(1, 2) for t in (key, value))
    query, key, value = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (query, key, value))
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale
    )
    return output.squeeze(0).transpose(0, 1)


def _call_packing(
    module: Any, *tensors: Any, packing: Attention, scaling: float, **options: Any
) -> tuple[torch.Tensor, None]:
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in tensors[:3])
    if any(each is not None for each in (*tensors[3:], *map(options.get, _UNSUPPORTED))):
        raise NotImplementedError("its attention is not plain")
    # DeepSeek's values are narrower than its keys.
    if (size := value.shape[-1]) < key.shape[-1]:
        value = F.pad(value, (0, key.shape[-1] - size))
    return packing(module.layer_idx, query, key, value, scaling)[None, ..., :size], None


AttentionInterface.register(_NAME, _call_packing)


def why_not_shared(config: Any) -> str | None:
    """As far as the config tells."""
    text = config.get_text_config()
    window, kinds = getattr(text, "sliding_window", None), getattr(text, "layer_types", None)
    if other := next((kind for kind in kinds or () if kind != "full_attention"), None):
        return f"it has layers of {other.replace('_', ' ')}"
    if window and not kinds and window < getattr(text, "max_position_embeddings", 2**31):
        return "it has a sliding window"
    if (getattr(text, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its rotary scaling depends on the length"
    return None


def packed(module: Any, ids: torch.Tensor, positions: torch.Tensor, packing: Attention) -> Any:
    """What the head reads."""
    output = module.base_model(
        input_ids=ids[None], position_ids=positions[None], use_cache=False, packing=packing
    )
    return output.last_hidden_state.squeeze(0)


@torch.no_grad()
def try_sharing(module: Any) -> str | None:
    """Put the module on the fast path, or else say why it stays on the plain one."""
    if reason := why_not_shared(module.config):
        return reason
    if not module.is_backend_compatible():
        return "its attention cannot be replaced"
    plain, seen = module.config._attn_implementation, list[int]()
    ids = torch.arange(2 * _TRIAL_TOKENS) * 7 % module.get_input_embeddings().num_embeddings

    def in_halves(layer: int, query: Any, key: Any, value: Any, scale: float) -> torch.Tensor:
        seen.append(layer)
        halves = zip(query.chunk(2), key.chunk(2), value.chunk(2), strict=True)
        return torch.cat([attend(q, k, v, scale) for q, k, v in halves])

    # GPT-2 would wait for the device to look for padding, of which there is none.
    module.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
    try:
        with _first_layers(module) as layers:
            expected = module(input_ids=ids.view(2, -1), use_cache=False).logits.flatten(0, 1)
            module.config._attn_implementation = _NAME
            hidden = packed(module, ids, torch.arange(_TRIAL_TOKENS).repeat(2), in_halves)
        error = (module.get_output_embeddings()(hidden) - expected).float().norm(dim=1)
        is_same = (error <= _TOLERANCES[expected.itemsize] * expected.float().norm(dim=1)).all()
        if is_same and seen == list(range(layers)):
            return None
        reason = "a packed sequence gives other logits"
    # A model that was not written for this fails in its own way.
    except Exception as error:
        reason = f"a packed sequence fails ({error!s:.80})"
    module.config._attn_implementation = plain
    return reason


@contextmanager
def _first_layers(module: Any) -> Iterator[int]:
    """The trial runs on the CPU, which would take minutes over all of a large model."""
    count = module.config.get_text_config().num_hidden_layers
    stack = next(m for m in module.modules() if type(m) is torch.nn.ModuleList and len(m) == count)
    rest = list(stack[_TRIAL_LAYERS:])
    del stack[_TRIAL_LAYERS:]
    try:
        yield len(stack)
    finally:
        stack.extend(rest)
