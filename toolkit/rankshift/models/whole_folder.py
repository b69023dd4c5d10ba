"""Builds a model's folder under a name of its own, so that it appears whole or not at all."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rankshift.storage import files


@contextmanager
def whole_folder(path: Path, replacing: Sequence[str] = ()) -> Iterator[Path]:
    """Gives an empty folder, which then becomes `path`. After a failure nothing of it is left.

    Anything at `path` but an empty folder is an error, unless `replacing` is given. That has the
    patterns of the names to drop there. Other files stay, unless the new folder has their name.
    """
    with _one_message(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            ".partial", f".{path.name}.", path.parent, ignore_cleanup_errors=True
        ) as scratch:
            # The temporary folder itself is private to its owner.
            folder = Path(scratch, "new")
            folder.mkdir()
            yield folder
            is_replaced = bool(replacing) and path.is_dir()
            if is_replaced:
                _keep_other_files(path, folder, replacing)
            for written in [*folder.rglob("*"), folder]:
                if not written.is_symlink():
                    files.sync(written)
            if is_replaced:
                path.rename(Path(scratch, "old"))
            # The system refuses this where `path` is a file, or a folder that holds anything.
            folder.rename(path)
        files.sync(path.parent)


def _keep_other_files(old: Path, new: Path, stale: Sequence[str]) -> None:
    for entry in old.iterdir():
        place = new / entry.name
        if place.exists() or any(map(entry.match, stale)):
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, place, symlinks=True)
        else:
            shutil.copy2(entry, place, follow_symlinks=False)


@contextmanager
def _one_message(path: Path) -> Iterator[None]:
    with files.writing(path):
        try:
            yield
        # safetensors and tokenizers report the system's errors as text, in classes of their own.
        except Exception as error:
            found = re.search(r"os error (\d+)", str(error))
            if not found:
                raise
            number = int(found[1])
            raise OSError(number, os.strerror(number)) from None
