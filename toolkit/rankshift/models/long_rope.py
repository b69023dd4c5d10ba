"""LongRoPE rotates every position in another way once a sequence has passed a length.

transformers decides by the longest sequence of a pass. As in its `generate`, a token here is
predicted under the rotation that the tokens before it call for. vLLM keeps to one for good.
"""

from typing import Any

import torch.nn.functional as F

from rankshift.config.learning import RolloutConfig


def has_long_rope(text: Any) -> bool:
    rope = getattr(text, "rope_parameters", None) or {}
    return rope.get("rope_type") == "longrope"


def switch_length(module: Any, rollout: RolloutConfig | None) -> int | None:
    """Return the most tokens that get the short rotation, or None if no pass has to mind that."""
    text = module.config.get_text_config()
    if not has_long_rope(text):
        return None
    length = text.rope_parameters["original_max_position_embeddings"]
    if not (rollout and rollout.traits.fixes_long_rope):
        return length
    if (rollout.max_model_len or text.max_position_embeddings) > length:
        rotary = module.get_decoder().rotary_emb
        rotary.register_forward_pre_hook(_add_a_far_position, with_kwargs=True)
        rotary.register_forward_hook(_drop_the_far_position)
    return None


def _add_a_far_position(rotary: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Make transformers take the long rotation, however short the sequence is."""
    inputs = [*args, *named.values()]
    states, positions = inputs
    positions = F.pad(positions, (0, 1), value=rotary.config.max_position_embeddings)
    return (states, positions), {}


def _drop_the_far_position(_rotary: Any, _inputs: Any, angles: Any) -> Any:
    return tuple(each[:, :-1] for each in angles)
