"""Tiny models that follow a script under a published template: each token decides the next."""

import re
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import tiny
from chat_templates import SOURCES

START = None
DRAFTED_SUM, REAL_SUM = "222", "7"


class Script(NamedTuple):
    template: str
    stops: list[str]
    """Those in the model's files."""
    special: list[str]
    steps: dict
    """For a token, the tokens that follow it, all equally likely. START is any other token."""
    thinking: list[str]
    """The tokens of a turn's thinking."""


def _between_think_tags(template, write_call, opens_it):
    draft = f"Perhaps {write_call(111, 111)}, or 8."
    real = write_call(3, 4)
    opening = [] if opens_it else ["<think>"]
    steps = {
        START: opening or [draft],
        "<think>": [draft],
        draft: ["</think>"] * 5 + ["<|im_end|>"],
        "</think>": [real, real, "<tool_call>?</tool_call>" + real, " 7"],
        real: ["<|im_end|>"],
        "<tool_call>?</tool_call>" + real: ["<|im_end|>"],
        " 7": ["<|im_end|>"],
    }
    special = ["<|im_start|>", "<|im_end|>"]
    return Script(template, ["<|im_end|>"], special, steps, [*opening, draft, "</think>"])


def _json(a, b):
    return f'<tool_call>\n{{"name": "add", "arguments": {{"a": {a}, "b": {b}}}}}\n</tool_call>'


def _xml(a, b):
    parameters = f"<parameter=a>\n{a}\n</parameter>\n<parameter=b>\n{b}\n</parameter>\n"
    return f"<tool_call>\n<function=add>\n{parameters}</function>\n</tool_call>"


def _harmony():
    def write_call(arguments):
        header = "<|channel|>commentary to=functions.add <|constrain|>json<|message|>"
        return f"<|start|>assistant{header}{arguments}"

    opening = "<|channel|>analysis<|message|>"
    draft = "Perhaps " + write_call('{"a": 111, "b": 111}')
    real = write_call('{"a": 3, "b": 4}')
    answer = "<|start|>assistant<|channel|>final<|message|>7"
    steps = {
        START: [opening],
        opening: [draft],
        draft: ["<|end|>"] * 5 + ["<|return|>"],
        "<|end|>": [real, real, real, write_call("?"), answer, answer],
        real: ["<|call|>"],
        write_call("?"): ["<|call|>"],
        answer: ["<|return|>"],
    }
    special = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|call|>", "<|return|>"]
    # Its files lack <|call|>, as some copies of gpt-oss do.
    return Script("gptoss", ["<|return|>"], special, steps, [opening, draft, "<|end|>"])


SCRIPTS = {
    "JSON": _between_think_tags("qwen3", _json, opens_it=False),
    "XML": _between_think_tags("nemotron_3_nano", _xml, opens_it=True),
    "harmony": _harmony(),
}


def save_model(script, folder):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = SOURCES[script.template]
    tokenizer.add_special_tokens({"extra_special_tokens": script.special})
    words = sorted({word for following in script.steps.values() for word in following})
    tokenizer.add_tokens([word for word in words if word not in script.special])
    # With bytes alone, the prompt that explains the tools would be most of a job's work.
    tokenizer.add_tokens(sorted(set(re.findall(r" [A-Za-z]{3,}", tokenizer.chat_template))))
    ids = tokenizer.convert_tokens_to_ids
    _, sizes = tiny.OTHERS["wide_untied"]
    settings = sizes | {"vocab_size": len(tokenizer), "max_position_embeddings": 2048}
    config = AutoConfig.for_model("llama", **settings, initializer_range=0.01)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    embeddings = model.get_input_embeddings().weight.data
    head = model.get_output_embeddings().weight.data
    # Each step of the script has a dimension of its own, and the small layers only add noise.
    embeddings[:, 0] = 4
    for dimension, (word, following) in enumerate(script.steps.items()):
        if word is not START:
            embeddings[ids(word), 0] = 0
            embeddings[ids(word), dimension] = 4
        for each in set(following):
            # The final norm makes that dimension as large as the root of the width.
            logit = 30 + torch.tensor(following.count(each)).log()
            head[ids(each), dimension] = logit / config.hidden_size**0.5
    model.generation_config.eos_token_id = ids(script.stops)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
