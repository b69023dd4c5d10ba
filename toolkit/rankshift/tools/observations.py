"""Turns what a tool or an environment returns into what the model reads."""

from typing import Any

from rankshift.data.prompts import is_chat, text_of, without_half_pairs
from rankshift.errors import UnsupportedError
from rankshift.samples.task import Message, Prompt

_MEDIA = ("image", "image_url", "audio", "video")


def text_of_result(value: Any) -> str:
    """Give a list of content blocks as its text, and anything else as Python prints it."""
    if not (isinstance(value, list) and value and all(map(_is_block, value))):
        return str(value)
    for block in value:
        if block["type"] != "text":
            raise UnsupportedError(
                f"a tool or an environment has returned content of type {block['type']!r}. "
                "The model can only be shown text."
            )
    return "".join(block["text"] for block in value)


def readable_text(value: Any, longest: int) -> str:
    """Give its text, cut short, and without halves of UTF-16 pairs, which no tokenizer takes."""
    text = text_of_result(value)
    if len(text) > longest:
        text = text[:longest] + " [cut]"
    return without_half_pairs(text)


def _is_block(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if value.get("type") == "text":
        return isinstance(value.get("text"), str)
    return value.get("type") in _MEDIA


def is_messages(value: Any) -> bool:
    return is_chat(value) and len(value) > 0


def with_observation(prompt: Prompt, observation: Prompt, system_prompt: str | None) -> Prompt:
    """Add what `reset` has returned to a row's prompt, which is empty if the row has none.

    Text goes to the end of the last message. So does that of the first user message in a list of
    messages. Its system message goes to the front, and the others follow the prompt.
    """
    if isinstance(observation, str):
        if isinstance(prompt, str) and prompt:
            return prompt + observation
        observation = [{"role": "user", "content": observation}]
    chat = _as_messages(prompt, system_prompt)
    added = list(observation)
    if added[0]["role"] == "system":
        system = added.pop(0)
        if chat and chat[0]["role"] == "system":
            chat[0] = _extended(chat[0], "\n\n" + system["content"])
        else:
            chat.insert(0, system)
    if prompt and added and added[0]["role"] == "user":
        chat[-1] = _extended(chat[-1], added.pop(0)["content"])
    return chat + added


def _as_messages(prompt: Prompt, system_prompt: str | None) -> list[Message]:
    """A prompt that is a chat has its system message already."""
    if not isinstance(prompt, str):
        return list(prompt)
    texts = {"system": system_prompt, "user": prompt}
    return [{"role": role, "content": text} for role, text in texts.items() if text]


def _extended(message: Message, text: str) -> Message:
    if not text:
        return message
    return message | {"content": (text_of(message, marks_images=True) or "") + text}
