"""A signal only sets a flag. The worker sees it between two pieces of work, and passes it on."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Slurm's warning of the time limit, and scancel or preemption. SIGINT is left alone: it is how
# mpiexec ends the other ranks when one has died.
STOPPING = (signal.SIGUSR2, signal.SIGTERM)

received: set[signal.Signals] = set()


@contextmanager
def handled(handler: Callable[[signal.Signals], object], *more: signal.Signals) -> Iterator[None]:
    """Call `handler` for the stopping signals, and for `more`, inside this block.

    Python lets only the main thread set a handler. In any other thread, nothing changes.
    """

    def on_signal(number: int, frame: object) -> None:
        handler(signal.Signals(number))

    earlier = {}
    if threading.current_thread() is threading.main_thread():
        for number in STOPPING + more:
            earlier[number] = signal.signal(number, on_signal)
    try:
        yield
    finally:
        for number, restored in earlier.items():
            signal.signal(number, restored or signal.SIG_DFL)
