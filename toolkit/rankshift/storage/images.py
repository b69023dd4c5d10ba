"""A run's images on disk: each encoded file once, under its hash, however often it is shown."""

import os
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rankshift.samples.group import Group
from rankshift.samples.image import ImageFile
from rankshift.storage import files
from rankshift.storage.run_folder import IMAGES, PARTS


def keep_images(groups: Sequence[Group], archive: Path) -> None:
    """Store the groups' images. Each group then names them by their paths from the archive."""
    beside = Path("..") if archive.parent.name == PARTS else Path()
    for group in groups:
        kept = []
        for image in group.images:
            path = beside / IMAGES / image.sha256[:2] / image.sha256
            _write_once(image, archive.parent / path)
            kept.append(replace(image, source=path))
        group.images = tuple(kept)


def _write_once(image: ImageFile, path: Path) -> None:
    if path.exists():
        return
    # Two nodes may write one image at the same moment.
    own = path.with_name(f".{uuid.uuid4().hex}")
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_bytes(own, image.read())
        os.replace(own, path)
        files.sync(path.parent)
