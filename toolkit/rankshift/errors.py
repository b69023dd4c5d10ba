"""The errors that reach users as a message, without a traceback."""

import signal
from collections.abc import Iterable
from difflib import get_close_matches

from rankshift.printing import fit_to_show


class _ForUsers(Exception):
    def __str__(self) -> str:
        return fit_to_show(super().__str__())


class InputError(_ForUsers):
    """The config, or something that it names, is wrong. Nothing has been overwritten."""

    exit_status = 2


class UnsupportedError(InputError):
    """A tool or an environment cannot be played rightly. Unlike a failure, that ends the job."""


class JobError(_ForUsers):
    """A job started and did not finish."""

    exit_status = 1


class StoppedError(JobError):
    """A signal stopped the job, which saved its last finished step first."""

    def __init__(self, by: signal.Signals, steps: int) -> None:
        super().__init__(by, steps)
        self.by = by
        self.steps = steps
        self.exit_status = 128 + by

    def __str__(self) -> str:
        return f"by {self.by.name}, with {self.steps} steps saved. The same config again resumes."


class GaveUpError(TimeoutError):
    """A built-in reward has reached a time limit of its own."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or nothing when none is near."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for use inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
