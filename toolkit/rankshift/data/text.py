"""Opens a file as its content says: decompressed, and decoded."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
from pathlib import Path
from typing import IO, Any

from rankshift.data.rows import MAX_BYTES
from rankshift.errors import InputError
from rankshift.printing import log

# Unicode, and what Excel and Notepad save in. A short text fits too many of the rarer ones.
_ENCODINGS = [
    f"utf-{form}" for form in ("8", "8-sig", "16", "16-le", "16-be", "32", "32-le", "32-be")
]
_ENCODINGS += [*(f"cp{page}" for page in (*range(1250, 1257), 932, 949)), "gb18030", "big5"]
# What Western text does not have: a word without an ASCII letter, or a letter in UTF-8.
_NOT_WESTERN = re.compile(
    rb"(?<![A-Za-z\x80-\xff])[\xc0-\xff]{2,}(?![A-Za-z])|[\xc2\xc3][\x80-\xbf]"
)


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
    import chardet

    sample = _sample(path)
    guess = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=len(sample) + 1)
    if not (encoding := guess["encoding"] or "utf-8").lower().startswith("utf"):
        encoding = legacy or _announced(path, sample, encoding if guess["confidence"] > 0.1 else "")
    return io.TextIOWrapper(open_bytes(path), encoding)


def _sample(path: Path) -> bytes:
    """The first lines that are not plain ASCII, since only those tell of an encoding."""
    sample = b""
    with open_bytes(path) as file:
        while len(sample) < 2**17 and (line := file.readline(MAX_BYTES)):
            sample += b"" if line.isascii() and b"\0" not in line else line
            if len(line) == MAX_BYTES:
                break
    return sample


def _announced(path: Path, sample: bytes, likely: str) -> str:
    """A few accents make no code page likely, and are then taken for Western."""
    if not likely and _NOT_WESTERN.search(sample):
        raise InputError(
            f"{path} is not all UTF-8, and its code page is unclear. Set data.encoding."
        )
    encoding = likely or "cp1252"
    words = [word for word in sample.decode(encoding, "replace").split() if not word.isascii()]
    log.warning(
        f"{path} is not UTF-8, and is read as {encoding}, so that it has {' '.join(words)!r:.60}. "
        "If that is wrong, set data.encoding."
    )
    return encoding
