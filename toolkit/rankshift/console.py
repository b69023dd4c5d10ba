"""Shows a job's output: a live line on a terminal, and plain lines anywhere else."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

_STEP_LINE = re.compile(r"step (\d+)/(\d+)  (reward|loss) ")


@contextmanager
def display() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows one line of the job's output."""
    if not sys.stdout.isatty():
        yield partial(print, flush=True)
        return
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    text = TextColumn("{task.description}", markup=False)
    with Progress(BarColumn(12), TimeRemainingColumn(compact=True), text, console=console) as bar:
        task = bar.add_task("starting", total=None)

        def show(line: str) -> None:
            step = _STEP_LINE.match(line)
            if step:
                bar.update(task, completed=int(step[1]), total=int(step[2]), description=line)
            else:
                console.print(line)

        yield show
