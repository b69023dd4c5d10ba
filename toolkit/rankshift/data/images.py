"""Finds and checks a row's images, in TRL's and verl's forms. One is in memory at a time."""

import base64
import binascii
import hashlib
import io
import json
import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from rankshift.data.prompts import has_parts, is_chat, is_image_part
from rankshift.data.rows import MAX_BYTES, Row, find_column
from rankshift.errors import InputError, first_line
from rankshift.samples.image import FORMATS, ImageFile, images_of

MAX_PIXELS = 50_000_000
_COLUMNS = ("image", "images")
_ENDINGS = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?)\W*$|^data:image/", re.IGNORECASE)
_PLACES = ("bytes", "path", "image", "url", "image_url")
"""The keys under which a Hugging Face image, verl's, or a part of a message has its file."""
_SIZING = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_UNUSED = "If the model is not meant to see it, set model.vision_tower=unused."


class ImageReader:
    """Reads the images of one set of rows."""

    def __init__(self, count_tokens: Callable[[ImageFile], int], why_not: str = "") -> None:
        """With a reason `why_not` to show images, a row that has one is refused."""
        self._count_tokens = count_tokens
        self._why_not = why_not
        self._digest = hashlib.sha256()
        self.most_tokens = 0
        """The most tokens that the images of one row take."""

    def with_files(self, row: Row, folder: Path) -> Row:
        """Return the row with checked files in its column. Paths start from `folder`."""
        columns = image_columns(tuple(row))
        if self._why_not and not columns:
            return row
        filled = [column for column in columns if _values(row[column])]
        if self._why_not:
            for column in filled:
                if _is_plainly_an_image(_values(row[column])[0]):
                    raise InputError(f'"{column}" holds an image, and {self._why_not}. {_UNUSED}')
            return row
        in_messages = _in_messages(row)
        if len(filled) + bool(in_messages) > 1:
            other = "its messages" if in_messages else f'"{filled[1]}"'
            raise InputError(f'it has images both in "{filled[0]}" and in {other}. Keep one.')
        if in_messages:
            return row | {"images": [_checked(value, folder) for value in in_messages]}
        if not filled:
            return row
        (column,) = filled
        files = [_checked(value, folder) for value in _values(row[column])]
        is_single = len(files) == 1 and column == find_column("image", row)
        return row | {column: files[0] if is_single else files}

    def note(self, row: Row) -> None:
        """Count the images of a row that is used."""
        if self._why_not:
            return
        images = images_of(row)
        self.most_tokens = max(self.most_tokens, sum(map(self._count_tokens, images)))
        for image in images:
            self._digest.update(image.sha256.encode())

    def hashes(self) -> list[str]:
        """Return the hash of all images that were noted, if there were any."""
        return [self._digest.hexdigest()] if self.most_tokens else []


@lru_cache(maxsize=256)
def image_columns(names: tuple[str, ...]) -> tuple[str, ...]:
    """Pick the columns that may hold images from a row's."""
    return tuple(filter(None, (find_column(name, names) for name in _COLUMNS)))


def _values(cell: Any) -> list[Any]:
    """List the images in a cell. A table holds several as JSON."""
    if isinstance(cell, str) and cell.startswith("["):
        with suppress(ValueError):
            cell = json.loads(cell)
    listed = cell if isinstance(cell, list) else [cell]
    # Only NaN differs from itself, and pandas writes it for an empty cell.
    return [value for value in listed if value not in (None, "") and value == value]


def _in_messages(row: Row) -> list[Any]:
    """List the parts of messages that hold an image themselves."""
    parts = []
    for chat in filter(is_chat, row.values()):
        for message in filter(has_parts, chat):
            parts += [each for each in message["content"] if is_image_part(each) and _place(each)]
    return parts


def _place(value: Any) -> Any:
    """Unwrap an image to its bytes or its path."""
    if not isinstance(value, dict):
        return value
    return _place(next(filter(None, map(value.get, _PLACES)), None))


def _is_plainly_an_image(value: Any) -> bool:
    """A column `image` may also name a container."""
    place = _place(value)
    return isinstance(place, bytes) or (isinstance(place, str) and bool(_ENDINGS.search(place)))


def _checked(value: Any, folder: Path) -> ImageFile:
    for key in _SIZING:
        if isinstance(value, dict) and value.get(key):
            raise InputError(f"an image has its own {key}. Use model.image_processor_kwargs.")
    source = _source(_place(value), folder)
    name = f"the image {source}" if isinstance(source, Path) else "an image"
    content = source if isinstance(source, bytes) else _read(source)
    if len(content) > MAX_BYTES:
        raise InputError(f"{name} is over 16 MiB. Save it smaller.")
    width, height = _upright_size(content, name)
    return ImageFile(hashlib.sha256(content).hexdigest(), width, height, source)


def _source(place: Any, folder: Path) -> bytes | Path:
    if isinstance(place, bytes):
        return place
    if not isinstance(place, str) or "\0" in place:
        raise InputError(
            f"an image must be a path, bytes or a Hugging Face image, and not {place!r:.60}. "
            f"{_UNUSED}"
        )
    if place.startswith(("http://", "https://")):
        raise InputError(f"the image {place:.200} is not fetched. Download it, and give its path.")
    if place.startswith("data:"):
        try:
            return base64.b64decode(place.partition(",")[2])
        except (binascii.Error, ValueError):
            raise InputError("an image's data: URL is not base64.") from None
    # `Path.expanduser` raises for a name such as `~1.png`.
    return folder / os.path.expanduser(place.strip().removeprefix("file://"))


def _read(path: Path) -> bytes:
    """Read a file, up to one byte past the limit."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except UnicodeEncodeError:
        raise InputError("an image's path has half of a UTF-16 pair, which is not text.") from None
    except OSError as error:
        advice = "" if _ENDINGS.search(path.name) else f" {_UNUSED}"
        raise InputError(
            f"cannot read the image {path!s:.300}: {error.strerror}.{advice}"
        ) from None


def _upright_size(content: bytes, name: str) -> tuple[int, int]:
    """Decode the whole file, since only that shows whether it is cut short."""
    from PIL import Image, ImageOps  # a run without images need not import it

    too_large = f"{name} has over {MAX_PIXELS // 10**6} million pixels. Scale it down."
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            if image.mode.startswith(("I", "F")):
                raise InputError(f"{name} has more than 8 bits a value. Save it with 8.")
            # A camera adds a preview to its JPEG as a second frame.
            if getattr(image, "is_animated", False) and image.format != "MPO":
                raise InputError(f"{name} has several frames. Save the one that is meant.")
            ImageOps.exif_transpose(image, in_place=True)
            return image.size
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is none of {', '.join(FORMATS)}.") from None
    # Each format's decoder fails in its own way.
    except Exception as error:
        raise InputError(f"{name} is broken: {first_line(error)}") from None
