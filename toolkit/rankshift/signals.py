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
    """Python lets only the main thread do this. In any other, nothing changes."""
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {
        number: signal.signal(number, lambda number, _: handler(signal.Signals(number)))
        for number in ((*STOPPING, *more) if is_main else ())
    }
    try:
        yield
    finally:
        for number, restored in earlier.items():
            signal.signal(number, restored or signal.SIG_DFL)
