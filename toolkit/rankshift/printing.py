"""The log. No failure to print stops training: not an unknown letter, nor a lost reader."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

log = logging.getLogger("rankshift")

_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# A shorter value is no token, and would match parts of ordinary words.
_SHORTEST_SECRET = 8
_secrets: dict[str, str] = {}


def keep_secret(key: str, value: str) -> None:
    """From now on, warnings and errors show this setting's key in the place of its value."""
    if len(value) >= _SHORTEST_SECRET and not os.path.exists(value):
        _secrets[value] = f"<{key}>"


def without_control_codes(text: str) -> str:
    """Escape control codes, so that a model's or an environment's text cannot steer a terminal."""
    return _CONTROL_CODE.sub(lambda code: ascii(code[0])[1:-1], text)


def fit_to_show(text: str) -> str:
    """Hide secrets and control codes. A warning or an error may quote what user code has raised."""
    for value in sorted(_secrets, key=len, reverse=True):
        text = text.replace(value, _secrets[value])
    return without_control_codes(text)


def _make_fit(record: logging.LogRecord) -> bool:
    clean = fit_to_show if record.levelno >= logging.WARNING else without_control_codes
    record.msg = clean(record.getMessage())
    record.args = ()
    return True


log.addFilter(_make_fit)


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), flush=True)


def print_log() -> None:
    """Send rankshift's log to standard output, unless the caller has set it up another way."""
    if not log.handlers:
        log.addHandler(_Lines())
        log.setLevel(logging.INFO)
        log.propagate = False


class _Forgiving:
    """A stream that escapes what it cannot encode, and goes to /dev/null once a write fails."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        with self._or_nowhere():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._or_nowhere():
            self._stream.flush()

    @contextmanager
    def _or_nowhere(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            # Python flushes once more as it exits, and would make a failure its exit status.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def forgiving() -> Iterator[None]:
    """Inside this block, no failure to write to standard output or error is raised."""
    # A stream that was closed at the start is None, to which `print` writes nothing.
    out = _Forgiving(sys.stdout) if sys.stdout else None
    err = _Forgiving(sys.stderr) if sys.stderr else None
    with redirect_stdout(out), redirect_stderr(err):
        yield
