"""The packed path: one sequence, in which a group's samples share their prompt.

It needs a model whose tokens meet only in plain causal attention, and whose logits are a linear
head's. The config rules most others out, and a trial against the padded path decides.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from rankshift.models.image_processing import decoder_of

_NAME = "rankshift"
_TRIAL_LAYERS = 4
_TRIAL_TOKENS = 8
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
    copies = query.shape[1] // key.shape[1]
    if copies > 1:
        key = key.unsqueeze(2).expand(-1, -1, copies, -1).flatten(1, 2)
        value = value.unsqueeze(2).expand(-1, -1, copies, -1).flatten(1, 2)
    query, key, value = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (query, key, value))
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale
    )
    return output.squeeze(0).transpose(0, 1)


def _call_packing(
    module: Any, *tensors: Any, packing: Attention, scaling: float, **options: Any
) -> tuple[torch.Tensor, None]:
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in tensors[:3])
    has_mask = any(each is not None for each in tensors[3:])
    has_options = any(options.get(name) is not None for name in _UNSUPPORTED)
    if has_mask or has_options:
        raise NotImplementedError("its attention is not plain")
    # DeepSeek's values are narrower than its keys.
    size = value.shape[-1]
    if size < key.shape[-1]:
        value = F.pad(value, (0, key.shape[-1] - size))
    return packing(module.layer_idx, query, key, value, scaling)[None, ..., :size], None


AttentionInterface.register(_NAME, _call_packing)


def why_not_shared(config: Any) -> str | None:
    """Say why a model cannot take the packed path, as far as its config tells."""
    text = config.get_text_config()
    window = getattr(text, "sliding_window", None)
    kinds = getattr(text, "layer_types", None)
    for kind in kinds or ():
        if kind != "full_attention":
            return f"it has layers of {kind.replace('_', ' ')}"
    if window and not kinds and window < getattr(text, "max_position_embeddings", 2**31):
        return "it has a sliding window"
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):
        return "its rotary scaling depends on the length"
    return None


def packed(
    module: Any, ids: torch.Tensor, positions: torch.Tensor, packing: Attention, **images: Any
) -> Any:
    """Run a packed sequence through the layers, and return the head's input."""
    inputs = {"input_ids": ids[None], "position_ids": positions[None]} | images
    output = module.base_model(**inputs, use_cache=False, packing=packing)
    return output.last_hidden_state.squeeze(0)


@torch.no_grad()
def try_sharing(module: Any) -> str | None:
    """Put the module on the packed path, or else say why it stays on the padded one."""
    reason = why_not_shared(module.config)
    if reason:
        return reason
    if not module.is_backend_compatible():
        return "its attention cannot be replaced"
    # A vision tower keeps its own attention.
    config = decoder_of(module).config
    own_attention = config._attn_implementation
    ids = torch.arange(2 * _TRIAL_TOKENS) * 7 % module.get_input_embeddings().num_embeddings
    # GPT-2 would wait for the device to look for padding, of which there is none.
    module.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
    try:
        if _packing_gives_the_same_logits(module, ids):
            return None
        reason = "a packed sequence gives other logits"
    # A model that was not written for this fails in its own way.
    except Exception as error:
        reason = f"a packed sequence fails ({error!s:.80})"
    config._attn_implementation = own_attention
    return reason


def _packing_gives_the_same_logits(module: Any, ids: torch.Tensor) -> bool:
    """Run the halves of `ids` as two rows, and then packed. The module keeps packed attention."""
    seen_layers = []

    def in_halves(layer: int, query: Any, key: Any, value: Any, scale: float) -> torch.Tensor:
        seen_layers.append(layer)
        halves = zip(query.chunk(2), key.chunk(2), value.chunk(2), strict=True)
        return torch.cat([attend(q, k, v, scale) for q, k, v in halves])

    with _first_layers(module) as layers:
        expected = module(input_ids=ids.view(2, -1), use_cache=False).logits.flatten(0, 1)
        decoder_of(module).config._attn_implementation = _NAME
        hidden = packed(module, ids, torch.arange(_TRIAL_TOKENS).repeat(2), in_halves)
    errors = (module.get_output_embeddings()(hidden) - expected).float().norm(dim=1)
    allowed = _TOLERANCES[expected.itemsize] * expected.float().norm(dim=1)
    return bool((errors <= allowed).all()) and seen_layers == list(range(layers))


@contextmanager
def _first_layers(module: Any) -> Iterator[int]:
    """Cut the module down to its first layers for a while, and give their number.

    The trial runs on the CPU, which would take minutes over all of a large model.
    """
    count = module.config.get_text_config().num_hidden_layers
    parts = decoder_of(module).modules()
    stack = next(m for m in parts if type(m) is torch.nn.ModuleList and len(m) == count)
    rest = list(stack[_TRIAL_LAYERS:])
    del stack[_TRIAL_LAYERS:]
    try:
        yield len(stack)
    finally:
        stack.extend(rest)
