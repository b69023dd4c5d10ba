"""TRL's published chat templates, on a small tokenizer that has all their tags as tokens."""

import os
import re
from copy import copy
from importlib.util import find_spec
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

import rankshift
from rankshift.chat.tokenizer import Tokenizer
from rankshift.models.files import ModelFiles

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
SOURCES = {path.stem: path.read_text("utf-8") for path in sorted(FOLDER.glob("*.jinja"))}
BAR = "\N{FULLWIDTH VERTICAL LINE}"
# The tokens on which each family's models stop, by the start of the template's name.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": [f"<{BAR}end▁of▁sentence{BAR}>"],
    "diffusion_gemma|gemma4": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>"],
    "llava|mistral|tinyllama": ["</s>"],
    "muse": ["<|eot|>"],
    "phi3|phi4_mini": ["<|end|>"],
    "": ["<|im_end|>"],
}
# Qwen's tokenizers have these as tokens, but not as special ones.
PLAIN_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "</tool_response>"]
SPECIAL = rf"<[|{BAR}][\w▁\"]+[|{BAR}]?>|<\w+\|>|\[/?[A-Z_]{{4,}}\]"


def stops_of(name):
    return next(stops for start, stops in STOPS.items() if re.match(start, name))


def save_tokenizer(folder):
    """With merges, so that a text that is cut in a wrong place gets other ids."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator([SOURCES["qwen3"], SOURCES["gptoss"], ">\n\n<\n\n" * 99], trainer)
    special = set(re.findall(SPECIAL, "".join(SOURCES.values())))
    special.update(*STOPS.values())
    backend.add_special_tokens(["<s>", *sorted(special)])
    backend.add_tokens(PLAIN_TOKENS)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder)
    AutoConfig.for_model("llama", vocab_size=len(tokenizer)).save_pretrained(folder)
    return folder


def with_template(base, name, tools=(), source=None, **settings):
    """As `base` would be with this template and its family's stops. Loading anew takes longer."""
    tokenizer = copy(base)
    tokenizer.backend = copy(base.backend)
    tokenizer.backend.chat_template = source or SOURCES[name]
    tokenizer.control_tokens = type(base.control_tokens)(tokenizer.backend)
    tokenizer.eos_ids = frozenset(base.backend.convert_tokens_to_ids([*stops_of(name), "</s>"]))
    tokenizer.tools = list(tools)
    tokenizer._template_kwargs = settings
    return tokenizer


def tool(name, **types):
    properties = {key: {"type": kind, "description": key} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {
        "type": "function",
        "function": {"name": name, "description": "Does it.", "parameters": parameters},
    }


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def split_turn(name, prompt, whole, last_words):
    """Cut a chat that a template has rendered into a context, and a turn with its stop."""
    shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
    if shared != prompt:
        # The prompt for a new turn holds more than a past turn does, such as `<think>`.
        shared = re.sub(r"<[^<>]*$", "", shared)
    end = whole.rindex(last_words) + len(last_words)
    stops = [*stops_of(name), "</s>"]
    ends = [whole.index(stop, end) + len(stop) for stop in stops if stop in whole[end:]]
    return shared, whole[len(shared) : min(ends, default=None)]


def base_tokenizer(folder):
    """rankshift's tokenizer with all the tags, and no template yet."""
    settings = {"model": {"name": save_tokenizer(folder)}, "data": {"path": "none.csv"}, "steps": 1}
    config = rankshift.load_config(settings | {"output": folder / "run"})
    return Tokenizer(ModelFiles(folder), config)
