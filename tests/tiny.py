"""Tiny models, a tokenizer and prompts, made on the spot so that tests need no network."""

import json
import os
import random
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

# A second thread only slows tensors of this size down.
torch.set_num_threads(1)

REWARDS = Path(__file__).with_name("sample_rewards.py")
TOOLS = Path(__file__).with_name("own_work") / "tools.py"
WITH_TOOLS = (
    f"tools={{functions: {TOOLS}:add, max_turns: 3, processes: 3}}",
    "rollout.max_new_tokens=80",
)
INNER_UPDATES = (
    "rollout.prompts_per_step=8",
    "train={updates_per_step: 2, epochs: 2, importance_cap: 1.1, entropy_coef: 0.05}",
)
BOS, EOS = 1, 2
# Several ids end a sample, so that a model with random weights stops at varied lengths.
EOS_IDS = [EOS, *range(200, 224)]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TOOL_TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}[can]{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
# Each is one token, so that a model with random weights calls its tool often.
CALLS = [
    f'<tool_call>{{"name": "add", "arguments": {{"a": {a}, "b": {b}}}}}</tool_call>'
    for a in range(5)
    for b in range(5, 10)
]

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
SHARING = {
    "llama": ("llama", _LLAMA | {"tie_word_embeddings": True, "attention_dropout": 0.1}),
    "qwen2": ("qwen2", _LLAMA | {"tie_word_embeddings": False}),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 16}),
    "mistral": ("mistral", _LLAMA | {"sliding_window": None}),
    "gpt2": ("gpt2", _SIZES | {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("gpt_neox", _SIZES | {"intermediate_size": 48}),
}
PLAIN = {
    "windowed": ("mistral", _LLAMA | {"sliding_window": 6}),
    "gemma2": ("gemma2", _LLAMA | {"head_dim": 8, "final_logit_softcapping": 2.0}),
    "bloom": ("bloom", _SIZES | {"hidden_dropout": 0.1}),
}
# vLLM's attention on a CPU takes no head under 32 values, and vLLM has no CodeGen.
_WIDE = _LLAMA | {"hidden_size": 128}
_SCALED = _WIDE | {"num_hidden_layers": 3, "intermediate_size": 384, "vocab_size": 2048}
OTHERS = {
    "prime": ("phi", _SIZES | {"num_hidden_layers": 1, "intermediate_size": 49}),
    "wide_tied": ("llama", _WIDE | {"tie_word_embeddings": True}),
    "wide_untied": ("qwen2", _WIDE | {"tie_word_embeddings": False}),
    "tools": ("llama", _WIDE | {"tie_word_embeddings": True}),
    # In a large model's proportions, so that no part of the memory hides in another's error.
    "like_qwen3": (
        "qwen3",
        _SCALED | {"head_dim": 32, "vocab_size": 4096, "tie_word_embeddings": True},
    ),
    "like_llama": (
        "llama",
        _SCALED | {"hidden_size": 256, "num_attention_heads": 8, "intermediate_size": 896},
    ),
    "codegen": ("codegen", _SIZES | {"rotary_dim": 4}),
}


_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 24}
FAMILIES = {
    "Llama": OTHERS["wide_tied"],
    "Qwen3-MoE": ("qwen3_moe", _WIDE | _EXPERTS | {"num_experts": 64, "head_dim": 32}),
    "DeepSeek-V3": (
        "deepseek_v3",
        _LLAMA
        | _EXPERTS
        | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
        | {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    ),
    "OLMo 2": ("olmo2", _LLAMA),
    "Phi-3": ("phi3", _LLAMA),
    "Phi-3 with LongRoPE": (
        "phi3",
        _WIDE
        | {"original_max_position_embeddings": 24}
        | {"rope_parameters": _LONG_ROPE | {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}},
    ),
    "Gemma 3": ("gemma3_text", _LLAMA | _WINDOWS | {"head_dim": 8}),
    "gpt-oss": (
        "gpt_oss",
        _LLAMA | _WINDOWS | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "Qwen3.5": ("qwen3_5_text", _LLAMA | _HYBRID),
    "Qwen3-Next": (
        "qwen3_next",
        _LLAMA | _HYBRID | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    ),
}


def gsm8k():
    """GSM8K's training set, for the long tests that use it."""
    beside = Path(__file__).parents[2] / "shared/data/gsm8k/train.jsonl"
    path = Path(os.environ.get("GSM8K_TRAIN", beside))
    return path if path.exists() else pytest.skip("set GSM8K_TRAIN to GSM8K's train.jsonl")


def make_tokenizer():
    """Bytes, and the one merge "ab". Like Llama's, it adds BOS, and so does its template."""
    tokens = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)


def save_model(name, folder, eos_ids=EOS_IDS, **changes):
    kind, sizes = (SHARING | PLAIN | OTHERS | FAMILIES)[name]
    tokenizer = make_tokenizer()
    if name == "tools":
        tokenizer.add_tokens(CALLS)
        tokenizer.chat_template = TOOL_TEMPLATE
    config = AutoConfig.for_model(
        kind,
        **{"vocab_size": len(tokenizer), "max_position_embeddings": 512} | sizes | changes,
        initializer_range=0.1,
        bos_token_id=BOS,
        eos_token_id=EOS,
        pad_token_id=EOS,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.generation_config.eos_token_id = eos_ids
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_with_vision(folder):
    """A Qwen3.5 checkpoint as they are published."""
    tokenizer = make_tokenizer()
    text = FAMILIES["Qwen3.5"][1] | {"vocab_size": len(tokenizer), "initializer_range": 0.1}
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), 32)
    vision = sizes | {"depth": 1, "num_heads": 2, "num_position_embeddings": 16, "patch_size": 2}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"patch_size": 2}')
    return folder


def save_classifier(kind, folder):
    tokenizer = make_tokenizer()
    sizes = _LLAMA | {"vocab_size": len(tokenizer), "initializer_range": 0.3}
    config = AutoConfig.for_model(kind, **sizes, num_labels=1, pad_token_id=EOS)
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_prompts(path, rows=13):
    """Text and chats of varied length. Every fourth row's samples all get one reward."""
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(rows):
            text = "".join(rng.choices("abc é", k=rng.randint(1, 20))) + str(number)
            prompt = [{"role": "user", "content": text}] if number % 3 == 0 else text
            row = {"prompt": prompt, "flat": number % 4 == 3}
            print(json.dumps(row | ({"max_new_tokens": 1} if number == 5 else {})), file=file)
    return path


# At AdamW's usual eps, a weight whose gradient is mere rounding moves by a third of the rate, in a
# direction that differs from the reference's. A wide model has a few such weights.
STEADY_ADAM = "train.eps=1e-6"
