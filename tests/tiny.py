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
    kind, sizes = (SHARING | PLAIN | OTHERS)[name]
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
