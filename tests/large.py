"""Large models as folders with a config and a tokenizer, and no weights."""

from transformers import AutoConfig

import tiny

# Billions of parameters; then hidden size, MLP size, layers, heads, key heads and vocabulary.
SIZES = {
    "1.5b": (1.54, 1536, 8960, 28, 12, 2, 151936),
    "7b": (7.61, 3584, 18944, 28, 28, 4, 152064),
    "32b": (32.8, 5120, 27648, 64, 40, 8, 152064),
    "8b": (8.19, 4096, 12288, 36, 32, 8, 151936),
    "30b_a3b": (30.5, 2048, 6144, 48, 32, 4, 151936),
    "70b": (70.6, 8192, 28672, 80, 64, 8, 128256),
}
KINDS = {
    "1.5b": {"tie_word_embeddings": True},
    "8b": {"model_type": "qwen3"},
    "30b_a3b": {"model_type": "qwen3_moe", "head_dim": 128},
    "70b": {"model_type": "llama"},
}
NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def save_all(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("large") for name in SIZES}
    for name, (_, *sizes) in SIZES.items():
        values = dict(zip((*NAMES, "num_key_value_heads", "vocab_size"), sizes, strict=True))
        usual = {"model_type": "qwen2", "max_position_embeddings": 2**19}
        AutoConfig.for_model(**usual | values | KINDS.get(name, {})).save_pretrained(folders[name])
        tiny.make_tokenizer().save_pretrained(folders[name])
    return folders
