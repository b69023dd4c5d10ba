"""The built-in tool `python`, which runs a model's code in the sandbox."""

import math
import random
from collections.abc import Callable
from pathlib import Path

from rankshift import sandbox

_PROGRAM = Path(__file__).with_name("interpreter_inside.py").read_text()


def make_python(timeout_s: float) -> Callable[[str], str]:
    """Return the tool. It ends the code well before a call's `timeout_s` is over."""
    cpu_seconds = math.ceil(timeout_s / 6)

    def python(code: str) -> str:
        """Run Python code, and return what it prints. Nothing is kept from one call to the next.

        Args:
            code: A whole program, with its imports.
        """
        # `random` has this call's own seed.
        result = sandbox.current().run(
            ["python3", "-u", "-c", _PROGRAM, str(random.getrandbits(32))],
            stdin=str(code),
            timeout_seconds=timeout_s * 2 / 3,
            cpu_seconds=cpu_seconds,
        )
        if result.limit == "output":
            return f"{result.stdout}\nThe program was stopped at its limit of output."
        if result.limit:
            # How much it has printed by then depends on the clock.
            return f"The program was stopped at its limit of {result.limit}."
        if result.exit_code > 1:
            return f"{result.stdout}The program ended with status {result.exit_code}."
        return result.stdout

    return python
