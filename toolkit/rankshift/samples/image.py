"""An image of a prompt. It travels and is stored as its encoded file, never as pixels."""

import hashlib
import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rankshift.errors import InputError

# Pillow would hand some other formats to programs outside it.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


@dataclass(frozen=True)
class ImageFile:
    sha256: str
    width: int
    height: int
    """Both are those of the upright image."""
    source: bytes | Path = field(compare=False, repr=False)
    """The file's content, or where it lies."""

    def read(self) -> bytes:
        """Return the file's content. A file that has changed since it was checked is refused."""
        if isinstance(self.source, bytes):
            return self.source
        try:
            content = self.source.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read the image {self.source}: {error.strerror}.") from None
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise InputError(f"the image {self.source} has changed since the run checked it.")
        return content

    def open(self) -> Any:
        """Return a Pillow image, as the model's processor gets it: upright, in RGB, on white."""
        from PIL import Image, ImageOps  # a run without images need not import it

        image = ImageOps.exif_transpose(Image.open(io.BytesIO(self.read()), formats=FORMATS))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


Images = tuple[ImageFile, ...]


def images_of(row: dict[str, Any]) -> Images:
    """Return a checked row's images, in the order in which its prompt shows them."""
    for value in row.values():
        if isinstance(value, ImageFile):
            return (value,)
        if isinstance(value, list) and value and isinstance(value[0], ImageFile):
            return tuple(value)
    return ()
