"""Shows a job's output: a live line on a terminal, and plain lines anywhere else."""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

_STEP_LINE = re.compile(r"step (\d+)/(\d+)  (.*)")


def print_line(line: str) -> None:
    print(line, flush=True)


@contextmanager
def display() -> Iterator[Callable[[str], None]]:
    """Gives a function that shows one line of the job's output."""
    if not sys.stdout.isatty():
        yield print_line
        return
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    text = TextColumn("{task.description}", markup=False)
    with Progress(BarColumn(12), TimeRemainingColumn(compact=True), text, console=console) as bar:
        task = bar.add_task("starting", total=None)

        def show(line: str) -> None:
            if step := _STEP_LINE.match(line):
                bar.update(task, completed=int(step[1]), total=int(step[2]), description=line)
            else:
                console.print(line)

        yield show


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_line(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def print_log() -> None:
    """Send rankshift's log to standard output, unless the caller has set it up another way."""
    log = logging.getLogger("rankshift")
    if not log.handlers:
        log.addHandler(_Lines())
        log.setLevel(logging.INFO)
        log.propagate = False
