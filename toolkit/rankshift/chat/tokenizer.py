"""Turns prompts into token ids and completions into text. Sampled ids are never re-tokenised."""

import copy
import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig

from rankshift.chat.control_tokens import ControlTokens
from rankshift.chat.examples import QUESTION, USER_TURN
from rankshift.chat.images import (
    as_parts,
    has_image_parts,
    images_in,
    processors_template,
    with_images,
    with_placeholders,
)
from rankshift.config import Config
from rankshift.data.images import image_columns
from rankshift.data.prompts import (
    IMAGE_MARK,
    PromptMaker,
    UnfitError,
    has_parts,
    template_settings,
    text_of,
)
from rankshift.data.rows import Row
from rankshift.errors import InputError, first_line
from rankshift.models.files import ModelFiles
from rankshift.models.image_processing import FAMILIES, ImageProcessing, is_only_multimodal
from rankshift.samples.image import images_of
from rankshift.samples.task import Message, Prompt

# Where a text meets its template, both may be cut into tokens in another way.
_SEAM_TOKENS = 8


def _most_tokens(text: str) -> int:
    """Return the most tokens that a text can have.

    No token is shorter than a byte, but a tokenizer may first expand a character.
    """
    if text.isascii():
        return len(text)
    try:
        return max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))
    except UnicodeEncodeError:
        raise InputError("the prompt has half of a UTF-16 pair, which is not text.") from None


class Tokenizer:
    """A model's tokenizer and chat template, with the run's settings for them."""

    def __init__(
        self, files: ModelFiles, config: Config, tools: Sequence[dict[str, Any]] = ()
    ) -> None:
        """`tools` are the JSON schemas that the chat template shows the model."""
        folder = files.folder
        try:
            shape = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self.backend: Any = AutoTokenizer.from_pretrained(
                files.tokenizer, trust_remote_code=False
            )
            has_own = (folder / "generation_config.json").exists()
            generation = GenerationConfig.from_pretrained(folder) if has_own else None
        except Exception as error:
            raise InputError(f"model.name: cannot load {folder}: {first_line(error)}") from None
        if not (type(shape) in MODEL_FOR_CAUSAL_LM_MAPPING or is_only_multimodal(shape)):
            raise InputError(f"model.name: {shape.model_type} is not a causal language model.")
        self.takes_images = shape.model_type in FAMILIES and config.model.vision_tower != "unused"
        self._folder = folder
        self._whole_shape = shape
        self._image_settings = config.model.image_processor_kwargs
        self._is_only_multimodal = is_only_multimodal(shape)
        if self._is_only_multimodal:
            self.backend.chat_template = processors_template(files) or self.backend.chat_template
        shape = shape.get_text_config()
        self.tools = list(tools)
        self._maker = PromptMaker(config.data)
        self.system_prompt = config.data.system_prompt or ""
        self._needs_chat = bool(tools or config.has_turns)
        self._template_kwargs = config.model.chat_template_kwargs
        path = config.model.chat_template
        if path:
            try:
                self.backend.chat_template = Path(path).read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise InputError(f"model.chat_template: cannot read it: {error}.") from None
        self.control_tokens = ControlTokens(self.backend)
        self.context: int = min(
            getattr(shape, "max_position_embeddings", None) or 2**31,
            config.rollout.max_model_len or 2**31,
        )
        self.longest_prompt = min(self.context - 1, config.data.max_prompt_tokens or 2**31)
        self._overheads: dict[tuple[str, ...], tuple[int, int]] = {}
        self._embeddings = getattr(shape, "vocab_size", None) or 2**31
        self._knows_all = max(self.backend.get_vocab().values()) < self._embeddings
        listed = getattr(generation or shape, "eos_token_id", None)
        if not isinstance(listed, list):
            listed = [listed]
        ends = [*listed, self.backend.eos_token_id]
        self.eos_ids = frozenset(token for token in ends if token is not None)
        self.continues_turns = config.data.continue_final_message
        self.keeps_special = config.rollout.keep_special_tokens
        special = {n for n, token in self.backend.added_tokens_decoder.items() if token.special}
        usual = (getattr(self.backend, f"{name}_token_id") for name in ("bos", "pad", "unk"))
        self._stripped = set() if self.keeps_special else special - {*usual, *self.eos_ids}

    def with_tools(self, tools: list[dict[str, Any]]) -> "Tokenizer":
        """Return a copy that shows the model these tools."""
        other = copy.copy(self)
        other.tools = self.control_tokens.escape_all(tools)
        other._overheads = {}
        vars(other).pop("shows_tools", None)
        return other

    def encode(self, prompt: Prompt, row: Row | None = None) -> list[int]:
        """Return the ids that the model reads for a prompt, with the row's template settings."""
        own = template_settings(row or {})
        prompt = self.for_model(prompt, self._needs_chat, row)
        if isinstance(prompt, str):
            has_bos = self.backend.bos_token and prompt.startswith(self.backend.bos_token)
            return self.encode_rendered(prompt, add_special=not has_bos)
        if self.tools and not self.shows_tools:
            prompt = self._with_tools(prompt)
        if self.continues_turns and prompt[-1]["role"] == "assistant":
            own |= {"continue_final_message": True, "add_generation_prompt": False}
        return self.encode_rendered(self.render(prompt, **own))

    def for_model(self, prompt: Prompt, needs_chat: bool = False, row: Row | None = None) -> Prompt:
        """Return a prompt as text to tokenize, or as a chat in the form that the template takes.

        The chat holds the row's images, for which `render` then writes the placeholders.
        """
        may_have_images = self._may_have_images(row)
        prompt = self._maker.for_model(prompt, needs_chat or may_have_images)
        if may_have_images and not isinstance(prompt, str):
            prompt = with_images(prompt, images_of(row or {}))
        if not isinstance(prompt, str) and any(map(has_parts, prompt)):
            return self._without_parts(prompt)
        return prompt

    @cached_property
    def image_processing(self) -> ImageProcessing:
        family = FAMILIES[self._whole_shape.model_type]
        return family(self._folder, self._whole_shape, self._image_settings)

    def _may_have_images(self, row: Row | None) -> bool:
        """Whether the row has a column for images. Its prompt is a chat, even if that is empty."""
        return self.takes_images and bool(image_columns(tuple(row or ())))

    def as_chat(self, prompt: Prompt) -> list[Message]:
        chat = self._maker.for_model(prompt, needs_chat=True)
        assert not isinstance(chat, str)
        return chat

    def _without_parts(self, chat: list[Message]) -> list[Message]:
        """Turn each content that is a list of parts into text, if the template takes text.

        Most templates would print such a list as Python does. A few take nothing else.
        """
        with suppress(InputError):
            if QUESTION in self.render([USER_TURN]):
                is_text = [has_parts(message) and not images_in([message]) for message in chat]
                pairs = zip(chat, is_text, strict=True)
                return [m | {"content": text_of(m)} if is_text else m for m, is_text in pairs]
        return chat

    @cached_property
    def shows_tools(self) -> bool:
        """Whether the template tells the model of its tools. DeepSeek's leave that to the user."""
        without = self.render([USER_TURN], tools=[])
        return self.render([USER_TURN]) != without

    def _with_tools(self, chat: list[Message]) -> list[Message]:
        """List the tools in the system message, unless `data.system_prompt` names them all."""
        names = [re.escape(tool["function"]["name"]) for tool in self.tools]
        if all(re.search(rf"\b{name}\b", self.system_prompt) for name in names):
            return chat
        schemas = [json.dumps(tool["function"], ensure_ascii=False) for tool in self.tools]
        listing = "\n".join(["You can call these tools:", *schemas])
        first, *others = chat
        if first["role"] == "system":
            return [first | {"content": f"{text_of(first)}\n\n{listing}"}, *others]
        return [{"role": "system", "content": listing}, *chat]

    def encode_rendered(self, text: str, add_special: bool = False, after: str = "") -> list[int]:
        """Tokenize a text that is ready for the model.

        A template writes its own special tokens. `after` is one that comes before the text.
        """
        ids = self.control_tokens.encode(text, add_special, after)
        self.check_embeddings(ids)
        return ids

    def check_embeddings(self, ids: list[int]) -> None:
        """Refuse a token that the tokenizer has, and the model does not."""
        last = max(ids, default=0)
        if last >= self._embeddings:
            raise InputError(
                f"the token {self.decode([last], False)!r} has the id {last}, and the model has "
                f"only {self._embeddings} embeddings. Save it after resize_token_embeddings."
            )

    def decode(self, ids: list[int], skip_special: bool = True) -> str:
        return self.backend.decode(
            ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False
        )

    def text_of(self, ids: list[int]) -> str:
        """Return a completion's text as rewards get it."""
        if self.keeps_special and ids[-1] in self.eos_ids:
            ids = ids[:-1]
        return self.decode(ids, skip_special=not self.keeps_special)

    def strips(self, ids: list[int]) -> bool:
        """Whether `text_of` leaves out a special token of these that could mean something."""
        return not self._stripped.isdisjoint(ids)

    def render(self, messages: list[Message], for_reply: bool = True, **own: Any) -> str:
        """Apply the chat template. With `for_reply` the text ends where the model's turn begins."""
        if not self.backend.chat_template:
            raise InputError(
                "this prompt is a chat, and the model has no chat template. Use an "
                "instruction-tuned model, model.chat_template, or plain text with data.chat=false."
            )
        ours: dict[str, Any] = {"tools": self.tools or None, "add_generation_prompt": for_reply}
        settings = self._template_kwargs | ours | own | {"tokenize": False}
        if self._is_only_multimodal and self._takes_only_parts:
            messages = list(map(as_parts, messages))
        try:
            text = self.backend.apply_chat_template(messages, **settings)
        # A template is a program, and can raise anything.
        except Exception as error:
            raise InputError(f"the model's chat template refuses it: {first_line(error)}") from None
        images = images_in(messages) if self.takes_images else []
        return with_placeholders(text, images, self.image_processing) if images else text

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Whether the template drops a content that is plain text, as SmolVLM's first ones do."""
        with suppress(Exception):
            return QUESTION not in self.backend.apply_chat_template([USER_TURN], tokenize=False)
        return True

    def check(self, prompt: Prompt, row: Row | None = None) -> None:
        """Refuse a prompt that the model cannot take. Most need no tokenising to tell."""
        self.check_lacks_no_image(prompt, row)
        is_plain = not (self._may_have_images(row) or template_settings(row or {}))
        most = self._upper_bound(prompt) if is_plain else None
        if most is not None and most <= self.longest_prompt:
            return
        length = len(self.encode(prompt, row))
        if not 0 < length <= self.longest_prompt:
            whose = (
                "the model" if self.longest_prompt == self.context - 1 else "data.max_prompt_tokens"
            )
            raise UnfitError(
                f"the prompt has {length} tokens, and {whose} takes 1 to {self.longest_prompt}."
            )

    def check_lacks_no_image(self, prompt: Prompt, row: Row | None) -> None:
        """Refuse a prompt with a place for an image, where the model would be shown none."""
        if self._may_have_images(row):
            return
        if not isinstance(prompt, str) and has_image_parts(prompt):
            cause = "this model is given only text"
            if self.takes_images:
                cause = 'the row has no column "images"'
            raise InputError(f"a message has a part for an image, and {cause}.")
        if self.takes_images and IMAGE_MARK in str(prompt):
            raise InputError(
                f'the prompt has {IMAGE_MARK}, and the row has no column "images". If that is '
                "meant as text, set model.vision_tower=unused."
            )

    def surely_fits(self, text: str, tokens: int) -> bool:
        """Whether its length shows that the model can read a text in so many tokens."""
        return _most_tokens(text) + _SEAM_TOKENS <= tokens and self._knows_all

    def _upper_bound(self, prompt: Prompt) -> int | None:
        """Return the most tokens that a prompt can have, or None if only tokenising can tell.

        That follows from the texts' lengths, and one tokenised sample of each sequence of roles.
        """
        roles: tuple[str, ...] = ()
        if not self._knows_all or (isinstance(prompt, str) and prompt.isspace()):
            return None
        if isinstance(prompt, str):
            size = _most_tokens(prompt)
        elif all(map(_is_plain, prompt)):
            roles = tuple(message["role"] for message in prompt)
            size = sum(_most_tokens(message["content"]) for message in prompt)
        else:
            return None
        if roles not in self._overheads:
            ids = self.encode([{"role": role, "content": QUESTION} for role in roles] or QUESTION)
            texts = max(1, len(roles))
            repeats = max(0, self.decode(ids).upper().count(QUESTION) - texts)
            self._overheads[roles] = len(ids) + _SEAM_TOKENS * (texts + repeats), 1 + repeats
        overhead, copies = self._overheads[roles]
        return overhead + copies * size


def _is_plain(message: Message) -> bool:
    """Whether a message is a role and a text, and nothing else."""
    if not (isinstance(message.get("content"), str) and isinstance(message["role"], str)):
        return False
    return len(message) == 2 or len([each for each in message.values() if each is not None]) == 2
