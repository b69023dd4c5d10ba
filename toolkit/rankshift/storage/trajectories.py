"""Scored groups as HDF5. A group in shared memory and a file of an archive are the same image.

docs/run-folder.md describes the format.
"""

import io
import json
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rankshift.samples.group import Group, Heading
from rankshift.samples.image import ImageFile
from rankshift.samples.sample import Sample
from rankshift.samples.sequence import IDS, LOGPROBS, TRAINED, VERSION, TokenSequence
from rankshift.storage.files import check_format

FORMAT = 6
GROUP = np.dtype(
    [
        (name, "<i8")
        for name in ("step", "position", "row", "policy_version", "prompt_length", "samples")
    ]
)
STORED_NAMES = {TRAINED: "tool_mask", VERSION: "token_versions"}
"""Any other column is stored under its own name."""

_SAMPLE = np.dtype([("length", "<i8"), ("text_bytes", "<i8"), ("reward", "<f8"), ("ended", "u1")])
_SEQUENCE = np.dtype([("sample", "<i8"), ("length", "<i8")])
_TOKEN = np.dtype([("id", "<i4"), ("logprob", "<f4")])
_IMAGES = "images"
_IMAGE_FILES = "image_files"
# Every dataset but these has a value for each token. So a new column needs no new format.
_NOT_COLUMNS = (
    "groups",
    "sets",
    "samples",
    "sequences",
    "prompt_ids",
    "tokens",
    "notes",
    "lost",
    "text",
    _IMAGES,
    _IMAGE_FILES,
)


def encode(groups: Sequence[Group]) -> bytes:
    samples = [sample for group in groups for sample in group.samples]
    texts = [sample.text.encode() for sample in samples]
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        write_headings(file, [group.heading for group in groups])
        file["samples"] = np.array(list(map(_sample_row, samples, texts)), _SAMPLE)
        if any(len(sample.sequences) > 1 for sample in samples):
            rows = [(n, len(each)) for n, sample in enumerate(samples) for each in sample.sequences]
            file["sequences"] = np.array(rows, _SEQUENCE)
        file["prompt_ids"] = np.concatenate([[], *(g.prompt_ids for g in groups)]).astype("<i4")
        _write_tokens(file, groups)
        notes = [(g.prompt, [(s.scores, s.turns) for s in g.samples]) for g in groups]
        file["notes"] = _as_bytes(notes)
        if any(sample.lost for sample in samples):
            file["lost"] = _as_bytes([sample.lost for sample in samples])
        if any(group.images for group in groups):
            _write_images(file, groups)
        file["text"] = np.frombuffer(b"".join(texts), "u1")
    return image.getvalue()


def write_headings(file: h5py.File, headings: Sequence[Heading]) -> None:
    """Write the format and the list of groups, with which an image and an index both begin."""
    file.attrs["format"] = FORMAT
    file["groups"] = np.array([each[:-1] for each in headings], GROUP)
    if any(each.set_name for each in headings):
        file["sets"] = _as_bytes([each.set_name for each in headings])


def read_headings(file: h5py.File, origin: Path) -> list[Heading]:
    check_format(origin, int(file.attrs["format"]), FORMAT)
    rows = file["groups"][()].tolist()
    names = _read_json(file, "sets") or [""] * len(rows)
    return [Heading._make((*row, name)) for row, name in zip(rows, names, strict=True)]


def _sample_row(sample: Sample, text: bytes) -> tuple[int, int, float, bool]:
    reward = math.nan if sample.reward is None else sample.reward
    return (sum(map(len, sample.sequences)), len(text), reward, sample.ended)


def _write_tokens(file: h5py.File, groups: Sequence[Group]) -> None:
    columns = TokenSequence.join([each for group in groups for each in group.sequences]).tokens
    if VERSION in columns:
        columns[VERSION] = np.concatenate([g.versions_of(s) for g in groups for s in g.sequences])
    if TRAINED in columns:
        columns[TRAINED] = columns[TRAINED].astype("u1")
    tokens = np.empty(len(columns[IDS]), _TOKEN)
    tokens["id"] = columns.pop(IDS)
    tokens["logprob"] = columns.pop(LOGPROBS)
    file["tokens"] = tokens
    for name, values in columns.items():
        file[STORED_NAMES.get(name, name)] = values


def _write_images(file: h5py.File, groups: Sequence[Group]) -> None:
    """An image has a path, or else a size. Its content is then the next part of `image_files`."""
    listed = []
    contents = []
    for number, group in enumerate(groups):
        for image in group.images:
            entry = {"group": number, "sha256": image.sha256, "size": [image.width, image.height]}
            if isinstance(image.source, bytes):
                entry["bytes"] = len(image.source)
                contents.append(image.source)
            else:
                entry["path"] = str(image.source)
            listed.append(entry)
    file[_IMAGES] = _as_bytes(listed)
    if contents:
        file[_IMAGE_FILES] = np.frombuffer(b"".join(contents), "u1")


def _read_images(file: h5py.File, groups: Sequence[Group], folder: Path) -> None:
    contents = io.BytesIO(file[_IMAGE_FILES][()].tobytes() if _IMAGE_FILES in file else b"")
    for entry in _read_json(file, _IMAGES):
        source = folder / entry["path"] if "path" in entry else contents.read(entry["bytes"])
        width, height = entry["size"]
        groups[entry["group"]].images += (ImageFile(entry["sha256"], width, height, source),)


def _as_bytes(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), "u1")


def decode(image: bytes, origin: Path = Path("a group")) -> list[Group]:
    with h5py.File(io.BytesIO(image), "r") as file:
        headings = read_headings(file, origin)
        samples = _read_samples(file)
        prompt_ids = file["prompt_ids"][()]
        groups = []
        for step, position, row, version, length, count, name in headings:
            own = list(islice(samples, count))
            groups.append(
                Group(step, position, row, version, prompt_ids[:length], own, set_name=name)
            )
            prompt_ids = prompt_ids[length:]
        # The first formats have no notes.
        for group, (prompt, notes) in zip(groups, _read_json(file, "notes"), strict=False):
            group.prompt = prompt
            for sample, (scores, turns) in zip(group.samples, notes, strict=True):
                sample.scores = scores
                sample.turns = turns
        if _IMAGES in file:
            _read_images(file, groups, origin.parent)
    return groups


def _read_samples(file: h5py.File) -> Iterator[Sample]:
    text = io.BytesIO(file["text"][()].tobytes())
    rows = file["samples"][()]
    samples = [
        Sample([], bool(ended), text.read(size).decode(), None if math.isnan(reward) else reward)
        for _, size, reward, ended in rows.tolist()
    ]
    for sample, cause in zip(samples, _read_json(file, "lost"), strict=False):
        sample.lost = cause
    # Without this dataset, each sample is one sequence.
    owners = file["sequences"][()].tolist() if "sequences" in file else enumerate(rows["length"])
    whole = _read_tokens(file)
    start = 0
    for number, length in owners:
        samples[number].sequences.append(whole[start : start + length])
        start += length
    return iter(samples)


def _read_tokens(file: h5py.File) -> TokenSequence:
    tokens = file["tokens"][()]
    columns = {IDS: tokens["id"].copy(), LOGPROBS: tokens["logprob"].copy()}
    own_names = {stored: name for name, stored in STORED_NAMES.items()}
    for name in file:
        if name not in _NOT_COLUMNS:
            columns[own_names.get(name, name)] = file[name][()]
    if TRAINED in columns:
        columns[TRAINED] = columns[TRAINED].astype(bool)
    return TokenSequence(columns)


def _read_json(file: h5py.File, name: str) -> list[Any]:
    return json.loads(file[name][()].tobytes()) if name in file else []
