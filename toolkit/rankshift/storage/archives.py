"""A step's groups on disk: one file or, from several nodes, an index and a file from each."""

import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from rankshift.errors import InputError
from rankshift.samples.group import Group, Heading
from rankshift.samples.sample import Sample
from rankshift.samples.sequence import EXPERTS, IDS, LOGPROBS, TRAINED, VERSION, TokenSequence
from rankshift.storage import files, trajectories
from rankshift.storage.run_folder import PARTS


class Listed(NamedTuple):
    """What can be known of a stored group without reading a token."""

    heading: Heading
    file: Path


class StoredSample(NamedTuple):
    group: Group
    number: int
    """Its place in the group."""

    @property
    def set_name(self) -> str:
        return self.group.set_name

    @property
    def sample(self) -> Sample:
        return self.group.samples[self.number]

    def lines(self) -> Iterator[dict[str, Any]]:
        """One for each of its sequences."""
        group = self.group
        named_set = {"set": self.set_name} if self.set_name else {}
        turns = self.sample.turns_by_sequence()
        for at, sequence in enumerate(self.sample.sequences):
            place = {"step": group.step, "row": group.row, "sample": self.number, "sequence": at}
            yield place | _line(group, self.sample, sequence, turns[at]) | named_set


def part_of(archive: Path, node: int) -> Path:
    return archive.parent / PARTS / f"{archive.stem}.node{node}.h5"


def write_index(archive: Path, groups: Sequence[Heading], nodes: Sequence[int]) -> None:
    """Write it last, when every part is on disk."""
    names = [part_of(archive, node).name for node in nodes]
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        trajectories.write_headings(file, groups)
        file[PARTS] = np.frombuffer(json.dumps(names).encode(), "u1")
    files.write_bytes(archive, image.getvalue())


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, ValueError) as error:
        raise InputError(f"{path} is not a whole trajectory file: {error}") from None


def list_groups(archive: Path) -> list[Listed]:
    """In the order of their positions."""
    # Some sites refuse HDF5's own locks, which it does not take on a file that is open already.
    with _reading(archive), archive.open("rb") as opened, h5py.File(opened, "r") as file:
        headings = trajectories.read_headings(file, archive)
        paths = [archive] * len(headings)
        if PARTS in file:
            names = json.loads(file[PARTS][()].tobytes())
            paths = [archive.parent / PARTS / name for name in names]
    return list(map(Listed, headings, paths))


def read_file(path: Path) -> dict[int, Group]:
    """The groups that this one file holds, by their positions."""
    with _reading(path):
        return {group.position: group for group in trajectories.decode(path.read_bytes(), path)}


def read_archive(archive: Path) -> list[Group]:
    listed = list_groups(archive)
    held = {path: read_file(path) for path in dict.fromkeys(each.file for each in listed)}
    with _reading(archive):
        groups = [held[each.file][position] for position, each in enumerate(listed)]
    # In an older run only the archive's name tells a held-out set.
    for group in groups:
        group.set_name = group.set_name or set_of(archive)
    return groups


def set_of(archive: Path) -> str:
    """The name of the held-out set whose archive this is, or nothing."""
    return archive.suffixes[0][1:] if archive.suffixes[1:] else ""


def read_groups(archives: Iterable[Path]) -> Iterator[list[StoredSample]]:
    """The samples of each group in these archives."""
    for path in archives:
        for group in read_archive(path):
            yield [StoredSample(group, n) for n in range(len(group.samples))]


def read_samples(archives: Iterable[Path]) -> Iterator[dict[str, Any]]:
    """A line for each sequence of these archives, as `rankshift samples` prints it."""
    for group in read_groups(archives):
        for stored in group:
            yield from stored.lines()


def _line(
    group: Group, sample: Sample, sequence: TokenSequence, turns: list[tuple[bool, str]]
) -> dict[str, Any]:
    versions = group.versions_of(sequence).tolist()
    line = {
        "policy_version": min(versions, default=group.version),
        "prompt_ids": group.prompt_ids.tolist(),
        "completion_ids": sequence.ids.tolist(),
        "logprobs": sequence.logprobs.tolist(),
        "reward": sample.reward,
        "completion": sample.text,
        trajectories.STORED_NAMES[VERSION]: versions,
        "prompt": group.prompt,
        "rewards": sample.scores,
    }
    if turns:
        line["turns"] = [
            {"by": "model" if is_own else "environment", "text": text} for is_own, text in turns
        ]
    if group.images:
        line["images"] = [os.path.abspath(str(image.source)) for image in group.images]
    if sample.lost:
        line["lost"] = sample.lost
    for name, values in sequence.tokens.items():
        if name == TRAINED:
            line[trajectories.STORED_NAMES[TRAINED]] = values.astype(int).tolist()
        elif name not in (IDS, LOGPROBS, VERSION, EXPERTS):
            line[name] = values.tolist()
    return line
