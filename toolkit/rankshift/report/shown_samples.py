"""The samples that a run's page shows: the best and the worst of its first and last steps."""

import base64
import io
import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from rankshift.errors import InputError
from rankshift.report.transcript import Part, conversation, place_of, printable
from rankshift.samples.image import ImageFile
from rankshift.storage.archives import StoredSample, read_groups
from rankshift.storage.run_folder import RunFolder

# An agent's episode can run to megabytes.
_MOST_CHARACTERS = 60_000
_MOST_PARTS = 60
_MOST_IMAGES = 8
_IMAGE_PIXELS = 320
_ENDS = ("The first", "The last")
"""What is shown where no sample is better than another."""


class Shown(NamedTuple):
    caption: str
    parts: list[Part]
    images: list[str]
    """Small copies of its prompt's, as data URLs."""


def shown_samples(folder: RunFolder) -> dict[str, list[Shown]]:
    """By the heading under which they stand."""
    archives = folder.archives()
    found = {}
    if len(archives) > 1:
        found["The first step"] = _of_a_step(archives[0])
    if archives:
        found["The last step"] = _of_a_step(archives[-1])
    return found


def _of_a_step(archive: Path) -> list[Shown]:
    by_set = defaultdict[str, list[StoredSample]](list)
    for group in read_groups([archive]):
        by_set[group[0].set_name] += group
    shown = []
    for name in sorted(by_set):
        samples = sorted(by_set[name], key=_rank)
        if _rank(samples[0]) == _rank(samples[-1]):
            ends = samples[:1] + samples[1:][-1:]
            shown += [_shown(place, stored) for place, stored in zip(_ENDS, ends, strict=False)]
        else:
            shown += [_shown("The best", samples[-1]), _shown("The worst", samples[0])]
    return shown


def _rank(stored: StoredSample) -> float:
    return -math.inf if stored.sample.reward is None else stored.sample.reward


def _shown(which: str, stored: StoredSample) -> Shown:
    reward = stored.sample.reward
    scored = "unscored" if reward is None else f"reward {reward:.3g}"
    caption = f"{which}: {place_of(stored)}, {scored}"
    images = stored.group.images
    if len(images) > _MOST_IMAGES:
        caption += f". The first {_MOST_IMAGES} of its {len(images)} images are shown"
    try:
        small = [_thumbnail(image) for image in images[:_MOST_IMAGES]]
    except InputError as error:
        caption += f". Its images are lost: {error}"
        small = []
    return Shown(caption, _shortened(conversation(stored)), small)


def _thumbnail(image: ImageFile) -> str:
    """It is encoded anew, so the page holds nothing of the user's file but pixels."""
    pixels = image.open()
    pixels.thumbnail((_IMAGE_PIXELS, _IMAGE_PIXELS))
    content = io.BytesIO()
    pixels.save(content, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def _shortened(parts: list[Part]) -> list[Part]:
    """Leave out the middle of a long conversation, and the middle of each long part."""
    if len(parts) > _MOST_PARTS:
        half = _MOST_PARTS // 2
        gap = Part("left out", f"[{len(parts) - 2 * half:,} parts, which `rankshift samples` has]")
        parts = [*parts[:half], gap, *parts[-half:]]
    room = _MOST_CHARACTERS
    lengths = sorted(len(part.text) for part in parts)
    # Short parts stay whole, and the long ones share what room they leave.
    while lengths and lengths[0] * len(lengths) <= room:
        room -= lengths.pop(0)
    most = room // len(lengths) if lengths else _MOST_CHARACTERS
    return [part._replace(text=printable(_without_middle(part.text, most))) for part in parts]


def _without_middle(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
