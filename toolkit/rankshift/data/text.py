"""Opens a file as its content says: decompressed, and decoded."""

import bz2
import gzip
import io
import json
import logging
import lzma
import zipfile
from functools import partial
from pathlib import Path
from typing import IO, Any

from rankshift.data.rows import MAX_BYTES, RowError
from rankshift.errors import InputError

log = logging.getLogger("rankshift")

# What Excel and Notepad save in, by region. A short text fits too many of the rarer ones.
_LEGACY = ("cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949", "big5")


def _zstandard(path: Path) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(str(path), "zstd"))


def _zip_member(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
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
    opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None)
    return opener(path) if opener else path.open("rb")


def open_text(path: Path, legacy: str | None) -> IO[str]:
    """`legacy` is the encoding of a file that is not Unicode. Every line end reads as a newline."""
    return _decoded(path, _unicode_of(path) or legacy or _legacy_encoding_of(path))


def _decoded(path: Path, encoding: str) -> IO[str]:
    return io.TextIOWrapper(open_bytes(path), encoding)


def _unicode_of(path: Path) -> str | None:
    with open_bytes(path) as file:
        # JSON's rule knows UTF-16 and UTF-32, with a byte-order mark and without.
        if not (unicode := json.detect_encoding(file.read(4))).startswith("utf-8"):
            return unicode
    try:
        with _decoded(path, "utf-8") as text:
            while text.read(2**22):
                pass
    except UnicodeDecodeError:
        return None
    return "utf-8-sig"


def _legacy_encoding_of(path: Path) -> str:
    import chardet

    foreign: list[tuple[int, bytes]] = []
    in_utf8 = 0
    with _decoded(path, "latin-1") as file:
        lines = enumerate(iter(partial(file.readline, MAX_BYTES), ""), start=1)
        for number, line in ((n, line) for n, line in lines if not line.isascii()):
            try:
                line.encode("latin-1").decode()
                in_utf8 += 1
            except UnicodeDecodeError:
                foreign.append((number, line.encode("latin-1")))
            if len(foreign) == 1000:
                break
    number, first = foreign[0]
    if in_utf8 >= len(foreign):
        raise RowError(number, "not UTF-8, although other lines are. Save the file as UTF-8.")
    sample = b"".join(line for _, line in foreign)
    guess = chardet.detect(sample, include_encodings=_LEGACY)
    encoding = guess["encoding"] if guess["encoding"] and guess["confidence"] > 0.1 else "cp1252"
    words = [word for word in first.decode(encoding, "replace").split() if not word.isascii()]
    log.warning(
        f"{path} is not UTF-8, and is read as {encoding}, so that line {number} has "
        f"{' '.join(words)!r:.60}. If that is wrong, set data.encoding."
    )
    return encoding
