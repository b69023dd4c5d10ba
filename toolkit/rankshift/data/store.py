"""Checked rows in one unnamed temporary file, from which rank 0 reads them one at a time.

No process holds the data in memory, and a change to the user's files cannot reach a live run.
"""

import os
import pickle
import struct
import tempfile
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from rankshift.data.rows import Row
from rankshift.samples.task import Prompt
from rankshift.storage import files


class Entry(NamedTuple):
    number: int
    """The row's place in the data, from 0. Dropped rows count."""
    row: Row
    prompt: Prompt
    max_new_tokens: int | None


class Store:
    """A file of the pickled entries, and then of where each starts. It goes when its maker does."""

    def __init__(self, entries: Iterable[bytes], keep: bool = True) -> None:
        offsets = array("q", [0])
        with files.writing(Path(tempfile.gettempdir())):
            self._file: IO[bytes] | None = tempfile.TemporaryFile()  # noqa: SIM115
            for entry in entries:
                written = self._file.write(entry) if keep else 0
                offsets.append(offsets[-1] + written)
            self._file.write(offsets)
            self._file.flush()
        self._count = len(offsets) - 1
        self._index_at = offsets[-1]
        self._path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"

    def __getstate__(self) -> dict[str, Any]:
        """Leave the file out. A copy on this host reopens it, as rank 0 does its launcher's."""
        return vars(self) | {"_file": None}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Entry:
        if self._file is None:
            self._file = open(self._path, "rb")  # noqa: SIM115
        descriptor = self._file.fileno()
        two_offsets = os.pread(descriptor, 16, self._index_at + 8 * index)
        start, stop = struct.unpack("qq", two_offsets)
        pickled = os.pread(descriptor, stop - start, start)
        return Entry(*pickle.loads(pickled))


class Shuffle:
    """The endless sequence of entries that a run trains on. Each pass is shuffled anew."""

    def __init__(self, count: int, seed: int, shuffle: bool) -> None:
        self._count = count
        self._seed = seed
        self._shuffle = shuffle
        self._epoch = -1
        self._order = np.empty(0, np.int64)

    def __getitem__(self, place: int) -> int:
        epoch, within = divmod(place, self._count)
        if not self._shuffle:
            return within
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([self._seed, epoch]).permutation(self._count)
        return int(self._order[within])
