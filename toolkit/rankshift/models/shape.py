"""A model's sizes, from its config alone."""

import functools
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rankshift.config import RolloutConfig
from rankshift.models.weights import Layout

# Prompts are not tokenised before a run, so estimates take them to be this long.
PROMPT_TOKENS = 256


@dataclass(frozen=True)
class Shape:
    parameters: int
    largest_parameter: int
    layers: int
    hidden: int
    mlp: int
    vocabulary: int
    context: int
    cache_values: int
    """Keys and values for one token, over all layers."""

    @classmethod
    @functools.cache
    def read(cls, folder: Path) -> "Shape":
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            module = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        text = config.get_text_config()

        def size(name: str, default: int) -> int:
            return value if isinstance(value := getattr(text, name, None), int) else default

        layers, hidden = size("num_hidden_layers", 1), size("hidden_size", 1)
        heads = size("num_attention_heads", 1)
        key_width = size("num_key_value_heads", heads) * size("head_dim", hidden // heads)
        return cls(
            Layout(module.named_parameters()).elements,
            max(parameter.numel() for parameter in module.parameters()),
            layers,
            hidden,
            size("intermediate_size", 4 * hidden),
            size("vocab_size", 1),
            size("max_position_embeddings", 2048),
            2 * layers * key_width,
        )

    def cache_tokens(self, rollout: RolloutConfig) -> int:
        """What a rank's fullest batch holds."""
        groups = min(rollout.max_groups, rollout.prompts_per_step)
        return groups * (PROMPT_TOKENS + rollout.samples_per_prompt * rollout.max_new_tokens)

    def cpu_cache_bytes(self, width: int, rollout: RolloutConfig) -> int:
        """vLLM's cache on a CPU. It wants room for one sequence of full length at least."""
        longest = rollout.engine_args.get("max_model_len")
        longest = longest if isinstance(longest, int) and longest > 0 else self.context
        # Each sample fills its last block of 128 tokens only in part.
        tokens = self.cache_tokens(rollout) + 128 * min(rollout.max_sequences, 64)
        return width * self.cache_values * max(tokens, longest + 256)
