"""Tools as they are written for TRL."""

import asyncio
import os
import random
import signal
import time


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    # Calls end in any order, whatever their seeds.
    time.sleep(random.SystemRandom().random() / 50)
    return a + b


def slow(seconds):
    time.sleep(seconds)


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


async def later(a):
    await asyncio.sleep(0.01)
    return a
