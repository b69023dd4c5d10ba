"""A new folder beside a run's, for an evaluation or a reproduction. No two commands get one."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rankshift.errors import InputError
from rankshift.processes import launched_rank, launched_tasks
from rankshift.storage.sweep_folder import is_sweep


def is_first_rank() -> bool:
    """Whether this task makes the folder, and reads it. Under `srun`, all run the command."""
    return not (launched_tasks() and launched_rank())


@contextmanager
def beside(root: Path, purpose: str) -> Iterator[Path]:
    """Make a folder beside `root`, and remove it afterwards if nothing has been written in it."""
    stem = f"{root}-{purpose}"
    if is_sweep(root.parent):
        # Among the sweep's runs, it would be taken for one of them.
        stem = f"{root.parent}-{purpose}/{root.name}"
    if not is_first_rank():
        yield Path(stem)
        return
    new_parents = [path for path in Path(stem).parents if not path.exists()]
    folder = _make(stem)
    try:
        yield folder
    finally:
        with suppress(OSError):
            for path in (folder, *new_parents):
                path.rmdir()


def _make(stem: str) -> Path:
    """Make the first of STEM, STEM-2, STEM-3 and so on that does not exist."""
    for number in itertools.count(1):
        folder = Path(stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            if isinstance(error, FileExistsError) and error.filename == str(folder):
                continue
            raise InputError(
                f"cannot make {folder}: {error.strerror}. Choose a folder with output=PATH."
            ) from None
        break
    return folder
