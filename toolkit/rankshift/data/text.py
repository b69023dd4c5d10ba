"""Opens a file as its content says: decompressed, and decoded."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
from pathlib import Path
from typing import IO, Any

from rankshift.errors import InputError


def _zstandard(path: Path) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(str(path), "zstd"))


def _zip_member(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [
            name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name
        ]
        if len(names) != 1:
            raise InputError(
                f"{path} is an archive of {len(names)} files. Unpack it or, if it is a "
                "spreadsheet, save it as CSV."
            )
        return archive.open(names[0])


_OPENERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": _zstandard,
    b"PK\x03\x04": _zip_member,
}


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        start = file.read(8)
    for magic, opener in _OPENERS.items():
        if start.startswith(magic):
            return opener(path)
    return path.open("rb")


def open_text(path: Path, legacy: str | None) -> IO[str]:
    """Open a file as text, in which every line end reads as a newline.

    `legacy` is the encoding of a file that is not Unicode.
    """
    with open_bytes(path) as file:
        encoding: str = json.detect_encoding(file.read(4))
    if legacy and encoding == "utf-8" and not _needs_utf8(path):
        encoding = legacy
    return io.TextIOWrapper(open_bytes(path), encoding)


def _needs_utf8(path: Path) -> bool:
    """Whether a file is valid UTF-8 and more than ASCII, so that a code page would garble it."""
    is_ascii = True
    with io.TextIOWrapper(open_bytes(path), "utf-8") as file:
        try:
            # It reads to the end, since a later byte may show that this is not UTF-8.
            for chunk in iter(lambda: file.read(2**20), ""):
                if not chunk.isascii():
                    is_ascii = False
        except UnicodeDecodeError:
            return False
    return not is_ascii
