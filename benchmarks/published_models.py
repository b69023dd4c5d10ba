"""The sizes of published models, from their cards, so that none needs to be downloaded."""

from pathlib import Path

from transformers import AutoConfig

_SIZES = (
    *("model_type", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size", "tie_word_embeddings"),
)
# By a part of the model's name. The experts are those that transformers gives a qwen3_moe.
MODELS = {
    "1.5B": ("qwen2", 1536, 8960, 28, 12, 2, 151936, True),
    "Qwen3-4B": ("qwen3", 2560, 9728, 36, 32, 8, 151936, True),
    "Qwen2.5-7B": ("qwen2", 3584, 18944, 28, 28, 4, 152064, False),
    "deepseek-math-7b": ("llama", 4096, 11008, 30, 32, 32, 102400, False),
    "Llama-3.1-8B": ("llama", 4096, 14336, 32, 32, 8, 128256, False),
    "Qwen3-8B": ("qwen3", 4096, 12288, 36, 32, 8, 151936, False),
    "Qwen3-14B": ("qwen3", 5120, 17408, 40, 40, 8, 151936, False),
    "Qwen3-30B-A3B": ("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, False),
    "Qwen2.5-32B": ("qwen2", 5120, 27648, 64, 40, 8, 152064, False),
    "Qwen3-32B": ("qwen3", 5120, 25600, 64, 64, 8, 151936, False),
    "70B": ("llama", 8192, 28672, 80, 64, 8, 128256, False),
}


def save_config(name: str, parent: Path) -> Path:
    """Write the config.json of the model that has this name, and return its folder."""
    (key,) = (key for key in MODELS if key in name)
    sizes = dict(zip(_SIZES, MODELS[key], strict=True))
    config = AutoConfig.for_model(**sizes, head_dim=128, max_position_embeddings=131072)
    config.save_pretrained(parent / key)
    return parent / key
