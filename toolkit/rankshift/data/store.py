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

from rankshift.data.prompts import Prompt
from rankshift.data.rows import Row
from rankshift.storage import files


class Entry(NamedTuple):
    number: int
    """The row's place in the data, from 0. Dropped rows count."""
    row: Row
    prompt: Prompt
    max_new_tokens: int | None


class Store:
    """The pickled entries, and then where each starts. The file goes when its maker does."""

    def __init__(self, entries: Iterable[bytes], keep: bool = True) -> None:
        offsets = array("q", [0])
        with files.writing(Path(tempfile.gettempdir())):
            self._file: IO[bytes] | None = tempfile.TemporaryFile()  # noqa: SIM115
            for entry in entries:
                offsets.append(offsets[-1] + (self._file.write(entry) if keep else 0))
            self._file.write(offsets)
            self._file.flush()
        self._count, self._index_at = len(offsets) - 1, offsets[-1]
        self._path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"

    def __getstate__(self) -> dict[str, Any]:
        """A copy can be read on the same host, as rank 0 reads its launcher's."""
        return vars(self) | {"_file": None}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Entry:
        self._file = self._file or open(self._path, "rb")  # noqa: SIM115
        descriptor = self._file.fileno()
        start, stop = struct.unpack("qq", os.pread(descriptor, 16, self._index_at + 8 * index))
        return Entry(*pickle.loads(os.pread(descriptor, stop - start, start)))


class Shuffle:
    """The endless sequence of entries that a run trains on. Each pass is shuffled anew."""

    def __init__(self, count: int, seed: int, shuffle: bool) -> None:
        self._count, self._seed, self._shuffle = count, seed, shuffle
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def __getitem__(self, place: int) -> int:
        epoch, within = divmod(place, self._count)
        if not self._shuffle:
            return within
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([self._seed, epoch]).permutation(self._count)
        return int(self._order[within])
