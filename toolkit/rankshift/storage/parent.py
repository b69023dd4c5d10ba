"""parent/ in a branch's folder: the checkpoint that it starts from, safe from the parent's pruning.

It is a run folder in small, with the parent's manifest and metrics. See docs/run-folder.md.
"""

import os
import shutil
from pathlib import Path

from rankshift.config import Config
from rankshift.config.private import public_values
from rankshift.storage import files
from rankshift.storage.run_folder import ORIGIN, RunFolder, step_of


def place_of(folder: RunFolder, checkpoint: Path) -> Path:
    """Where the branch in `folder` reads its parent's checkpoint: in its copy, once it has one."""
    origin = folder.parent / ORIGIN
    if origin.exists() and files.read_json(origin)["checkpoint"] == str(checkpoint):
        return RunFolder(folder.parent).checkpoint(step_of(checkpoint))
    return checkpoint


def keep(config: Config) -> None:
    """Make the copy, if this settled config is of a branch that has yet to save for itself."""
    folder = RunFolder(config.output)
    if not config.checkpoint.start_from or folder.checkpoints():
        return
    checkpoint = Path(config.checkpoint.start_from)
    if place_of(folder, checkpoint) != checkpoint:
        return
    theirs = RunFolder(checkpoint.parents[1])
    ours = RunFolder(files.partial_path(folder.parent))
    step = step_of(checkpoint)
    with files.writing(folder.parent):
        files.remove(ours.root)
        ours.checkpoint(step).mkdir(parents=True)
        for path in filter(Path.is_file, checkpoint.iterdir()):
            _link_or_copy(path, ours.checkpoint(step) / path.name)
        files.write_lines(ours.metrics, theirs.read_metrics()[:step])
        manifest = theirs.read_manifest()
        if manifest:
            public = public_values(theirs.read_config())
            files.write_json(ours.manifest, manifest | {"config": public})
        files.write_json(ours.root / ORIGIN, {"checkpoint": str(checkpoint)})
        files.commit(folder.parent)


def _link_or_copy(source: Path, target: Path) -> None:
    """Link a file, or else copy it. A checkpoint's files never change, and a link takes no room."""
    try:
        os.link(source, target)
    except OSError:
        # It lies on another file system, or belongs to someone else.
        shutil.copyfile(source, target)
        files.sync(target)
