"""Finds the files or datasets that `data.path` names, and reads each by its content."""

import glob
import hashlib
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from rankshift.config.inputs import DataConfig
from rankshift.data import hugging_face
from rankshift.data.json_rows import read_json
from rankshift.data.rows import Row, Rows
from rankshift.data.table_rows import read_table
from rankshift.data.text import open_bytes, open_text
from rankshift.errors import InputError, first_line
from rankshift.storage import files

_BATCH_ROWS = 256
_DAMAGE = (OSError, EOFError, ValueError, LookupError, lzma.LZMAError, zlib.error, zipfile.error)


def find_sources(config: DataConfig) -> list["Source"]:
    assert config.path
    sources: list[Source] = []
    names = [config.path] if isinstance(config.path, str) else config.path
    for name in names:
        if not os.path.isabs(name) or hugging_face.is_saved_dataset(Path(name)):
            sources.append(_Dataset(name, hugging_face.load(name, config.subset, config.split)))
            continue
        if os.path.isdir(name):
            paths = hugging_face.files_of_split(name, config.subset, config.split)
        else:
            paths = _matches(Path(name))
        sources += [_File(path, config.encoding) for path in paths]
    return sources


def _matches(pattern: Path) -> list[Path]:
    if os.path.exists(pattern) or not glob.has_magic(str(pattern)):
        return [pattern]
    # The folders that exist are taken as they are, even with brackets in their names.
    root = next(filter(os.path.isdir, pattern.parents))
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    paths = sorted(root / name for name in names if (root / name).is_file())
    if not paths:
        raise InputError(f"no file matches {pattern}.")
    return paths


def _arrow_rows(batches: Iterable[Any]) -> Rows:
    def convert(batch: Any) -> list[Row]:
        # A map would come out as a list of pairs. Asking for dicts slows every other type down.
        has_map = any("map<" in str(kind) for kind in batch.schema.types)
        return batch.to_pylist(maps_as_pydicts="strict" if has_map else None)

    return enumerate(chain.from_iterable(map(convert, batches)), start=1)


class _File:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path = path
        self.folder = path.parent
        """Where the paths in its rows start from."""
        self._encoding = encoding
        self._unit = "line"
        try:
            path.open("rb").close()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}.") from None

    def rows(self, key_column: str) -> Rows:
        try:
            yield from self._read(key_column)
        except UnicodeDecodeError as error:
            raise InputError(
                f"{self._path} is not text in {error.encoding}. Set data.encoding, as in cp1252, "
                "or save it as UTF-8. The data can be JSON, JSONL, CSV, TSV or parquet."
            ) from None
        except _DAMAGE as error:
            cause = getattr(error, "strerror", None) or first_line(error).rstrip(".")
            raise InputError(f"cannot read {self._path}: {cause}.") from None

    def _read(self, key_column: str) -> Rows:
        with open_bytes(self._path) as binary:
            magic = binary.read(6)
            if magic.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
                self._unit = "row"
                binary.seek(0)
                yield from _arrow_rows(_batches(binary, magic))
                return
        with open_text(self._path, self._encoding) as text:
            read = read_json if self._is_json(magic) else read_table
            yield from read(text, key_column)

    def _is_json(self, magic: bytes) -> bool:
        suffixes = self._path.name.lower()
        # The first character, past a byte order mark, white space and the NULs of UTF-16.
        start = magic.translate(None, b"\0\xef\xbb\xbf\xfe\xff \t\r\n")[:1]
        if re.search(r"\.[ct]sv(\.\w+)?$", suffixes):
            return start == b"{"
        return start in b"{[" or bool(re.search(r"\.(nd)?jsonl?(\.\w+)?$", suffixes))

    def place(self, number: int) -> str:
        return f"{self._path}, {self._unit} {number}"

    def sha256(self) -> str:
        return files.sha256(self._path)


def _batches(file: Any, magic: bytes) -> Iterable[Any]:
    import pyarrow.parquet

    if magic.startswith(b"PAR1"):
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        return parquet.iter_batches(_BATCH_ROWS, use_threads=False)
    if magic == b"ARROW1":
        arrow = pyarrow.ipc.open_file(file)
        return map(arrow.get_batch, range(arrow.num_record_batches))
    return pyarrow.ipc.open_stream(file)


class _Dataset:
    def __init__(self, name: str, dataset: Any) -> None:
        self._name = name
        self.folder = Path(name if os.path.isabs(name) else "").absolute()
        self._dataset = dataset
        self._digest = hashlib.sha256()

    def rows(self, key_column: str) -> Rows:
        for number, row in _arrow_rows(self._dataset.with_format("arrow").iter(_BATCH_ROWS)):
            # The cache's files differ with the library's version, and the rows do not.
            self._digest.update(ascii(row).encode())
            yield number, row

    def place(self, number: int) -> str:
        return f"{self._name}, row {number}"

    def sha256(self) -> str:
        """The hash of the rows that have been read, so call it after reading them."""
        return self._digest.hexdigest()


Source = _File | _Dataset
