"""Which commit of rankshift this is. setup.py runs this file too, so it imports nothing of ours."""

import subprocess
from pathlib import Path

STAMP = "commit.txt"
"""The file in the package in which a build from a checkout or a git URL leaves its commit."""
_PACKAGE = Path(__file__).parents[1]


def own_commit() -> str:
    stamp = _PACKAGE / STAMP
    return stamp.read_text() if stamp.exists() else commit_of_checkout()


def commit_of_checkout() -> str:
    """Ask git for the commit. It ends in -dirty where the package's files differ from it."""
    try:
        # An installed copy may lie inside a repository of the user's, which does not track it.
        _git("ls-files", "--error-unmatch", "__init__.py")
        commit = _git("rev-parse", "HEAD")
        is_dirty = _git("status", "--porcelain", ".")
    except (OSError, subprocess.SubprocessError):
        return "unknown"
    return f"{commit}-dirty" if is_dirty else commit


def _git(*words: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(_PACKAGE), *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    return done.stdout.strip()
