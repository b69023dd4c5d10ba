"""A signal only sets a flag. The worker sees it between two pieces of work, and passes it on."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Slurm's warning of the time limit, scancel or preemption, and Ctrl-C.
STOPPING = (signal.SIGUSR2, signal.SIGTERM, signal.SIGINT)

received: set[signal.Signals] = set()


@contextmanager
def handled(handler: Callable[[signal.Signals], object]) -> Iterator[None]:
    """Python lets only the main thread do this. In any other, nothing changes."""
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {
        number: signal.signal(number, lambda number, _: handler(signal.Signals(number)))
        for number in (STOPPING if is_main else ())
    }
    try:
        yield
    finally:
        for number, restored in earlier.items():
            signal.signal(number, restored or signal.SIG_DFL)
