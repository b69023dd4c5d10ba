"""What is on disk is whole or absent: write under a temporary name, sync, rename."""

import functools
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rankshift.errors import InputError, JobError
from rankshift.printing import log

known_hashes: dict[str, str] = {}
"""The hashes worked out so far, by each file's path, size and times.

A model takes minutes to hash. So a sweep's runs share these, and a job gets its submitter's.
"""


def partial_path(path: Path) -> Path:
    """Where `path` is built. No reader looks at such a name."""
    return path.with_name(f".{path.name}.partial")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file or folder, if it exists, so that no half of it stays under its name."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return
    doomed = path.with_name(f".{path.name}.old.partial")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(path.rename(doomed))


def commit(path: Path) -> None:
    """Give the finished file or folder at `partial_path(path)` its name."""
    partial = partial_path(path)
    for written in [*partial.glob("*"), partial]:
        sync(written)
    if path.is_dir():
        remove(path)
    partial.replace(path)
    sync(path.parent)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the path when a write fails, as it does on a full disk."""
    try:
        yield
    except OSError as error:
        raise JobError(f"cannot write {path}: {error.strerror or error}.") from error


def write_bytes(path: Path, content: bytes, is_private: bool = False) -> None:
    """Write a file whole or not at all. If it `is_private`, only its owner can ever read it."""
    with writing(path):
        partial = partial_path(path)
        partial.unlink(missing_ok=True)
        partial.touch(0o600 if is_private else 0o666)
        try:
            partial.write_bytes(content)
            commit(path)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_bytes(path, json.dumps(value, indent=indent).encode() + b"\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}.") from None


def append_line(path: Path, line: dict[str, Any]) -> None:
    with writing(path), path.open("a") as file:
        file.write(json.dumps(line) + "\n")
        file.flush()
        os.fsync(file.fileno())


def write_lines(path: Path, lines: Iterable[dict[str, Any]]) -> None:
    write_bytes(path, "".join(json.dumps(line) + "\n" for line in lines).encode())


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The JSON lines of a file that may not exist, without a last one that a kill cut short."""
    try:
        content = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}.") from None
    # A node that dies can leave NULs in the place of what it had not synced.
    texts = re.split(rb"[\n\0]+", content)[:-1]
    lines = []
    for text in texts:
        with suppress(ValueError):
            lines.append(json.loads(text))
    lines = [line for line in lines if isinstance(line, dict)]
    if len(lines) < len(texts) or b"\0" in content:
        _warn_once(f"{path} is damaged, and only its {len(lines)} whole lines are used.")
    return lines


@functools.cache
def _warn_once(text: str) -> None:
    log.warning(text)


def check_format(path: Path, found: int, known: int) -> None:
    if found > known:
        raise InputError(
            f"{path} has format {found}, and this rankshift reads up to {known}. Upgrade it."
        )


def sha256(path: Path) -> str:
    facts = path.stat()
    stamp = f"{path} {facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"
    if stamp not in known_hashes:
        with path.open("rb") as file:
            known_hashes[stamp] = hashlib.file_digest(file, "sha256").hexdigest()
    return known_hashes[stamp]
