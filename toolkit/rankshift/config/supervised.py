"""Which settings are for reinforcement learning alone, and so have no effect under `sft`."""

_SECTIONS = ("rewards", "scoring", "tools", "agent", "sandbox", "rollout")
_KEYS = {
    "data": "continue_final_message",
    "train": "clip_low clip_high advantage dual_clip entropy_coef teacher kl_coef importance_cap "
    "mask_truncated replay_routing",
    "eval": "samples_per_prompt temperature top_p top_k max_new_tokens pass_reward pass_threshold",
    "ranks": "policy",
    "tracking": "warn",
}


def is_only_for_rl(path: tuple[str | int, ...]) -> bool:
    """Whether the setting at this place is. A named set's keys go by those of its section."""
    section = str(path[0])
    name = path[-1]
    if path == ("rollout", "prompts_per_step"):
        return False
    return section in _SECTIONS or name in _SECTIONS or name in _KEYS.get(section, "").split()
