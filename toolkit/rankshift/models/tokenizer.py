"""Turns prompts into token ids and completions into text. Sampled ids are never re-tokenised."""

import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig

from rankshift.config import Config
from rankshift.errors import InputError, first_line
from rankshift.storage.prompts import Prompt

# No token is shorter than a byte, so a prompt this far under the limit fits with any template.
_TEMPLATE_ALLOWANCE = 512


class Tokenizer:
    def __init__(self, folder: Path, chat: bool, max_model_len: Any = None) -> None:
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self.backend: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise InputError(f"model.name: cannot load {folder}: {first_line(error)}") from None
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise InputError(f"model.name: {config.model_type} is not a causal language model.")
        config = config.get_text_config()
        self._chat = chat
        self._template_works = False
        self.context: int = getattr(config, "max_position_embeddings", None) or 2**31
        if isinstance(max_model_len, int) and max_model_len > 0:
            self.context = min(self.context, max_model_len)
        has_own = (folder / "generation_config.json").exists()
        generation = GenerationConfig.from_pretrained(folder) if has_own else config
        listed = getattr(generation, "eos_token_id", None)
        candidates = [
            *(listed if isinstance(listed, list) else [listed]),
            self.backend.eos_token_id,
        ]
        self.eos_ids = frozenset(token for token in candidates if token is not None)

    @classmethod
    def of(cls, folder: Path, config: Config) -> "Tokenizer":
        uses_vllm = config.rollout.engine == "vllm"
        longest = config.rollout.engine_args.get("max_model_len") if uses_vllm else None
        return cls(folder, config.data.chat, longest)

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str) and self._chat:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            has_bos = self.backend.bos_token and prompt.startswith(self.backend.bos_token)
            return self.backend.encode(prompt, add_special_tokens=not has_bos, verbose=False)
        # The template writes its own special tokens.
        return self.backend.encode(self._render(prompt), add_special_tokens=False, verbose=False)

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def check(self, prompt: Prompt) -> None:
        """Refuse a prompt that the model cannot take. Most need no tokenising to tell."""
        is_text = isinstance(prompt, str)
        if not is_text or (self._chat and not self._template_works):
            self.encode(prompt)
        if len(json.dumps(prompt)) + _TEMPLATE_ALLOWANCE < self.context and str(prompt).strip():
            return
        length = len(self.encode(prompt))
        if not 0 < length < self.context:
            raise InputError(
                f"the prompt has {length} tokens, and the model takes 1 to {self.context - 1}."
            )

    def _render(self, messages: list[dict[str, Any]]) -> str:
        if not self.backend.chat_template:
            raise InputError(
                "this prompt is a chat, and the model has no chat template. "
                "Use an instruction-tuned model, or plain text with data.chat=false."
            )
        try:
            text = self.backend.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"the model's chat template refuses it: {first_line(error)}") from None
        self._template_works = True
        return text
