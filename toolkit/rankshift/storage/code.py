"""reward-code/ in the run folder: the modules that the run used. See docs/run-folder.md."""

import stat
from pathlib import Path
from typing import NamedTuple

from rankshift.errors import InputError
from rankshift.storage import files

FORMAT = 1


class Source(NamedTuple):
    module: str
    content: bytes


Code = dict[str, Source]
"""The modules, by the path of each one's file."""


def write(folder: Path, code: Code) -> None:
    partial = files.partial_path(folder)
    index = {}
    with files.writing(folder):
        files.remove(partial)
        partial.mkdir()
        for number, (path, (module, content)) in enumerate(sorted(code.items())):
            name = f"{number}-{Path(path).name}"
            index[path] = {"module": module, "file": name}
            (partial / name).touch(0o666 if _is_open_to_all(Path(path)) else 0o600)
            (partial / name).write_bytes(content)
        files.write_json(partial / "index.json", {"format": FORMAT, "files": index})
        files.commit(folder)


def _is_open_to_all(source: Path) -> bool:
    """Whether anyone may read this file, and so its copy.

    A file that its owner has closed may hold a key. One that is gone may have been closed.
    """
    return source.exists() and bool(source.stat().st_mode & stat.S_IROTH)


def read(folder: Path) -> Code:
    """Read the stored modules. A run that has kept no code has none."""
    if not folder.exists():
        return {}
    index = files.read_json(folder / "index.json")
    files.check_format(folder, index["format"], FORMAT)
    try:
        return {
            path: Source(entry["module"], (folder / entry["file"]).read_bytes())
            for path, entry in index["files"].items()
        }
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from None
