"""LongRoPE rotates every position in another way once a sequence has passed a length.

transformers decides by the longest sequence of a pass. As in its `generate`, a token here is
predicted under the rotation that the tokens before it call for. vLLM keeps to one for good.
"""

from typing import Any

import torch.nn.functional as F

from rankshift.config.learning import RolloutConfig


def has_long_rope(text: Any) -> bool:
    return (getattr(text, "rope_parameters", None) or {}).get("rope_type") == "longrope"


def switch_length(module: Any, rollout: RolloutConfig | None) -> int | None:
    """The most tokens that get the short rotation, where a pass has to mind that."""
    if not has_long_rope(text := module.config.get_text_config()):
        return None
    length = text.rope_parameters["original_max_position_embeddings"]
    if not (rollout and rollout.traits.fixes_long_rope):
        return length
    if (rollout.max_model_len or text.max_position_embeddings) > length:
        rotary = module.get_decoder().rotary_emb
        rotary.register_forward_pre_hook(_add_a_far_position, with_kwargs=True)
        rotary.register_forward_hook(lambda _, __, angles: tuple(a[:, :-1] for a in angles))
    return None


def _add_a_far_position(rotary: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    states, positions = *args, *named.values()
    return (states, F.pad(positions, (0, 1), value=rotary.config.max_position_embeddings)), {}
