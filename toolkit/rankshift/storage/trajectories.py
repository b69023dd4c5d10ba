"""Scored groups as HDF5. A segment and a step's archive are the same immutable file image.

docs/run-folder.md describes the format.
"""

import io
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, islice
from pathlib import Path
from typing import Any, TypeVar

import h5py
import numpy as np

from rankshift.errors import InputError
from rankshift.storage.files import check_format

# Only a file with tool output needs format 2. Any other is still written as format 1.
FORMAT = 2
T = TypeVar("T")
_GROUP = np.dtype(
    [
        (name, "<i8")
        for name in ("step", "position", "row", "policy_version", "prompt_length", "samples")
    ]
)
_SAMPLE = np.dtype([("length", "<i8"), ("text_bytes", "<i8"), ("reward", "<f8"), ("ended", "u1")])
_TOKEN = np.dtype([("id", "<i4"), ("logprob", "<f4")])


@dataclass
class Sample:
    ids: list[int]
    logprobs: list[float]
    ended: bool = False
    """Whether it closed with an EOS token. Otherwise it was cut off."""
    text: str = ""
    reward: float | None = None
    tool_mask: list[int] | None = None
    """With tools: 1 for each token that was sampled, and 0 for each of a tool's output."""

    @property
    def sampled_tokens(self) -> int:
        return len(self.ids) if self.tool_mask is None else sum(self.tool_mask)

    def extend(self, ids: list[int], logprobs: list[float] | None) -> None:
        """Add a turn or, without log-probabilities, a tool's output."""
        assert self.tool_mask
        self.ids = self.ids + ids
        self.logprobs = self.logprobs + (logprobs or [0.0] * len(ids))
        self.tool_mask += [int(logprobs is not None)] * len(ids)

    def own(self, values: Iterable[T]) -> list[T]:
        """Of a value for each token, those of the sampled tokens."""
        return list(values if self.tool_mask is None else compress(values, self.tool_mask))


@dataclass
class Group:
    step: int
    position: int
    row: int
    version: int
    prompt_ids: list[int]
    samples: list[Sample]


def encode(groups: Sequence[Group]) -> bytes:
    samples = [sample for group in groups for sample in group.samples]
    texts = [sample.text.encode() for sample in samples]
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        file.attrs["format"] = 1
        if mask := [bit for sample in samples for bit in sample.tool_mask or ()]:
            file.attrs["format"], file["tool_mask"] = 2, np.array(mask, "u1")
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
        file["tokens"] = np.array(
            [pair for s in samples for pair in zip(s.ids, s.logprobs, strict=True)], _TOKEN
        )
        file["text"] = np.frombuffer(b"".join(texts), "u1")
    return image.getvalue()


def decode(image: bytes, origin: Path = Path("a segment")) -> list[Group]:
    with h5py.File(io.BytesIO(image), "r") as file:
        check_format(origin, int(file.attrs["format"]), FORMAT)
        group_rows, sample_rows = file["groups"][()].tolist(), file["samples"][()].tolist()
        prompt_ids = iter(file["prompt_ids"][()].tolist())
        tokens, text = file["tokens"][()], io.BytesIO(file["text"][()].tobytes())
        mask = iter(file["tool_mask"][()].tolist()) if "tool_mask" in file else None
    ids, logprobs = iter(tokens["id"].tolist()), iter(tokens["logprob"].tolist())
    samples = (
        Sample(
            list(islice(ids, length)),
            list(islice(logprobs, length)),
            bool(ended),
            text.read(text_bytes).decode(),
            None if math.isnan(reward) else reward,
            list(islice(mask, length)) if mask else None,
        )
        for length, text_bytes, reward, ended in sample_rows
    )
    return [
        Group(
            step, at, row, version, list(islice(prompt_ids, length)), list(islice(samples, count))
        )
        for step, at, row, version, length, count in group_rows
    ]


def read_archive(path: Path) -> list[Group]:
    try:
        return decode(path.read_bytes(), path)
    except (OSError, KeyError) as error:
        raise InputError(f"{path} is not a whole trajectory file: {error}") from None


def read_samples(archives: Iterable[Path]) -> Iterator[dict[str, Any]]:
    """Each sample of these archives, as `rankshift samples` prints it."""
    for path in archives:
        for group in read_archive(path):
            for number, sample in enumerate(group.samples):
                yield {
                    "step": group.step,
                    "row": group.row,
                    "sample": number,
                    "policy_version": group.version,
                    "prompt_ids": group.prompt_ids,
                    "completion_ids": sample.ids,
                    "logprobs": sample.logprobs,
                    "reward": sample.reward,
                    "completion": sample.text,
                } | ({"tool_mask": sample.tool_mask} if sample.tool_mask else {})


class TrajectoryBuffer:
    """The segments of the steps that have not been updated yet: at most `lag + 1` steps."""

    def __init__(self) -> None:
        self._steps: defaultdict[int, dict[int, bytes]] = defaultdict(dict)

    def put(self, step: int, position: int, segment: bytes) -> None:
        self._steps[step][position] = segment

    def get(self, step: int, position: int) -> bytes:
        return self._steps[step][position]

    def pop(self, step: int) -> list[bytes]:
        return [segment for _, segment in sorted(self._steps.pop(step, {}).items())]
