"""Puts a row's images into its chat, and their placeholders into the rendered text."""

from typing import Any

from rankshift.data.prompts import IMAGE_MARK, has_parts, is_image_part
from rankshift.errors import InputError
from rankshift.models.files import ModelFiles
from rankshift.models.image_processing import ImageProcessing
from rankshift.samples.image import ImageFile, Images
from rankshift.samples.task import Message
from rankshift.storage.files import read_json

Part = dict[str, Any]


def with_images(chat: list[Message], images: Images) -> list[Message]:
    """Give each image a part of a message, which holds its file.

    They go where the chat has parts for them, as in TRL, or `<image>` in its text, as in verl.
    A chat with neither gets them at the start of the user's first message.
    """
    contents = [_parts(message) for message in chat]
    places = [part for parts in contents for part in parts if part["type"] == "image"]
    roles = [message["role"] for message in chat]
    if images and not places and "user" in roles:
        places = [{"type": "image"} for _ in images]
        contents[roles.index("user")][:0] = places
    if len(places) != len(images):
        raise InputError(
            f"the chat has places for {len(places)} images, and the row has {len(images)}. Each "
            f"{IMAGE_MARK} in a message is such a place, even in an answer."
        )
    for part, image in zip(places, images, strict=True):
        part["image"] = image
    return [
        message | {"content": parts} if any(map(is_image_part, parts)) else message
        for message, parts in zip(chat, contents, strict=True)
    ]


def _parts(message: Message) -> list[Part]:
    """Return a message's content as new parts. Parquet gives each part the keys of all."""
    content = message.get("content")
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    elif not has_parts(message):
        return []
    parts: list[Part] = []
    for part in content or ():
        if is_image_part(part):
            parts.append({"type": "image"})
            continue
        if not isinstance(part.get("text"), str):
            raise InputError(f"a message has a part of type {part['type']!r}, which is not read.")
        for number, text in enumerate(part["text"].split(IMAGE_MARK)):
            if number:
                parts.append({"type": "image"})
            if text:
                parts.append({"type": "text", "text": text})
    return parts


def as_parts(message: Message) -> Message:
    text = message.get("content")
    return (
        message | {"content": [{"type": "text", "text": text}]}
        if isinstance(text, str)
        else message
    )


def processors_template(files: ModelFiles) -> str | None:
    """Read the template that older checkpoints keep for their processor. It alone knows images."""
    path = files.tokenizer / "chat_template.json"
    return read_json(path)["chat_template"] if path.exists() else None


def has_image_parts(chat: list[Message]) -> bool:
    parts = (part for message in filter(has_parts, chat) for part in message["content"])
    return any(map(is_image_part, parts))


def images_in(chat: list[Message]) -> list[ImageFile]:
    parts = [part for message in filter(has_parts, chat) for part in message["content"]]
    return [part["image"] for part in parts if isinstance(part.get("image"), ImageFile)]


def with_placeholders(text: str, images: list[ImageFile], processing: ImageProcessing) -> str:
    """Expand the marker that a chat template has written for each image."""
    first, *others = text.split(processing.marker)
    if len(others) != len(images):
        raise InputError(
            f"the rendered prompt has {processing.marker} {len(others)} times, and {len(images)} "
            "images. The chat template must write it once for each, and the text may not have it."
        )
    expanded = (processing.text(image) + rest for image, rest in zip(images, others, strict=True))
    return first + "".join(expanded)
