"""Scored groups as HDF5. A segment and a step's archive are the same immutable file image.

docs/run-folder.md describes the format.
"""

import io
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rankshift.errors import InputError
from rankshift.samples import EXPERTS, TEACHER_LOGPROBS, TOKEN_VERSIONS, TOOL_MASK, Group, Sample
from rankshift.storage.files import check_format

FORMAT = 5
# Each column's type, and the format that brought it. A file has the lowest format that holds it.
_COLUMNS = {
    TOOL_MASK: ("u1", 2),
    TOKEN_VERSIONS: ("<i4", 3),
    TEACHER_LOGPROBS: ("<f4", 4),
    EXPERTS: ("S", 5),
}
_GROUP = np.dtype(
    [
        (name, "<i8")
        for name in ("step", "position", "row", "policy_version", "prompt_length", "samples")
    ]
)
_SAMPLE = np.dtype([("length", "<i8"), ("text_bytes", "<i8"), ("reward", "<f8"), ("ended", "u1")])
_TOKEN = np.dtype([("id", "<i4"), ("logprob", "<f4")])


def encode(groups: Sequence[Group]) -> bytes:
    samples = [sample for group in groups for sample in group.samples]
    texts = [sample.text.encode() for sample in samples]
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        file.attrs["format"] = 1
        for name, (dtype, since) in _COLUMNS.items():
            if parts := [np.array(s.columns[name], dtype) for s in samples if name in s.columns]:
                file.attrs["format"], file[name] = since, np.concatenate(parts)
        file["groups"] = np.array(
            [
                (g.step, g.position, g.row, g.version, len(g.prompt_ids), len(g.samples))
                for g in groups
            ],
            _GROUP,
        )
        file["samples"] = np.array(
            [
                (len(s.ids), len(text), math.nan if s.reward is None else s.reward, s.ended)
                for s, text in zip(samples, texts, strict=True)
            ],
            _SAMPLE,
        )
        file["prompt_ids"] = np.array([token for g in groups for token in g.prompt_ids], "<i4")
        # A sample at a time: one call for a whole step would hold up this process's other threads.
        tokens = [np.array([*zip(s.ids, s.logprobs, strict=True)], _TOKEN) for s in samples]
        file["tokens"] = np.concatenate([np.empty(0, _TOKEN), *tokens])
        # Only people read these, so they need no format of their own.
        notes = [(g.prompt, [(s.scores, s.turns) for s in g.samples]) for g in groups]
        file["notes"] = np.frombuffer(json.dumps(notes).encode(), "u1")
        causes = [sample.lost for sample in samples]
        if any(causes):
            file["lost"] = np.frombuffer(json.dumps(causes).encode(), "u1")
        file["text"] = np.frombuffer(b"".join(texts), "u1")
    return image.getvalue()


def decode(image: bytes, origin: Path = Path("a segment")) -> list[Group]:
    with h5py.File(io.BytesIO(image), "r") as file:
        check_format(origin, int(file.attrs["format"]), FORMAT)
        group_rows, sample_rows = file["groups"][()].tolist(), file["samples"][()].tolist()
        prompt_ids = iter(file["prompt_ids"][()].tolist())
        tokens, text = file["tokens"][()], io.BytesIO(file["text"][()].tobytes())
        columns = {name: iter(file[name][()].tolist()) for name in _COLUMNS if name in file}
        notes = json.loads(file["notes"][()].tobytes()) if "notes" in file else []
        causes = json.loads(file["lost"][()].tobytes()) if "lost" in file else []
    ids, logprobs = iter(tokens["id"].tolist()), iter(tokens["logprob"].tolist())
    samples = (
        Sample(
            list(islice(ids, length)),
            list(islice(logprobs, length)),
            bool(ended),
            text.read(text_bytes).decode(),
            None if math.isnan(reward) else reward,
            {name: list(islice(values, length)) for name, values in columns.items()},
        )
        for length, text_bytes, reward, ended in sample_rows
    )
    groups = [
        Group(
            step, at, row, version, list(islice(prompt_ids, length)), list(islice(samples, count))
        )
        for step, at, row, version, length, count in group_rows
    ]
    for group, (prompt, scores) in zip(groups, notes, strict=False):
        group.prompt = prompt
        for sample, own in zip(group.samples, scores, strict=True):
            sample.scores, sample.turns = own
    for sample, cause in zip((s for g in groups for s in g.samples), causes, strict=False):
        sample.lost = cause
    return groups


def read_archive(path: Path) -> list[Group]:
    try:
        return decode(path.read_bytes(), path)
    except (OSError, KeyError, ValueError) as error:
        raise InputError(f"{path} is not a whole trajectory file: {error}") from None


def read_samples(archives: Iterable[Path]) -> Iterator[dict[str, Any]]:
    """Each sample of these archives, as `rankshift samples` prints it."""
    for path in archives:
        for group in read_archive(path):
            for number, sample in enumerate(group.samples):
                yield (
                    {
                        "step": group.step,
                        "row": group.row,
                        "sample": number,
                        "policy_version": min(group.versions_of(sample)),
                        "prompt_ids": group.prompt_ids,
                        "completion_ids": sample.ids,
                        "logprobs": sample.logprobs,
                        "reward": sample.reward,
                        "completion": sample.text,
                        TOKEN_VERSIONS: group.versions_of(sample),
                        "prompt": group.prompt,
                        "rewards": sample.scores,
                    }
                    | ({"set": path.suffixes[0][1:]} if path.suffixes[1:] else {})
                    | ({"turns": list(map(_turn, sample.turns))} if sample.turns else {})
                    | ({"lost": sample.lost} if sample.lost else {})
                    | {name: each for name, each in sample.columns.items() if name != EXPERTS}
                )


def _turn(pair: tuple[bool, str]) -> dict[str, str]:
    return {"by": "model" if pair[0] else "environment", "text": pair[1]}
