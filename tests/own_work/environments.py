"""Environments as they are written for TRL, and some that answer in plain text."""

import asyncio
import fcntl
import json
import os
import random
import subprocess
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path


class Till:
    """Keeps a running total, and writes down every call that it gets."""

    def __init__(self, log=None):
        self.log, self.calls, self.lock = log, [], threading.Lock()

    def reset(self, **row):
        self.total = 0
        self.calls.append(["reset", row])
        return " Use the till."

    def add(self, a: int, b: int) -> str:
        """Add two numbers to the total.

        Args:
            a: The first.
            b: The second.
        """
        self.calls.append(["add", a, b])
        time.sleep(random.SystemRandom().random() / 50)
        if a == 0:
            raise ValueError("no zeros")
        self.total += a + b
        return f"{len(self.calls)}:{self.total}"

    def get_reward(self):
        self.calls.append(["get_reward"])
        return self.total / 100

    def _close(self):
        if self.log and self.calls:
            with open(self.log, "a") as file:
                file.write(json.dumps(self.calls) + "\n")


def calls_seen(environments, **_):
    return [len(each.calls) for each in environments]


class Parrot:
    """Draws a start of its own, and then counts the characters that it has heard."""

    async def reset(self, **_):
        self.heard, self.turns = random.randrange(10, 100), random.randint(1, 3)
        return f" from {self.heard}"

    async def __call__(self, text):
        await asyncio.sleep(random.SystemRandom().random() / 50)
        self.heard, self.turns = self.heard + len(text), self.turns - 1
        return str(self.heard) if self.turns else None

    def get_reward(self):
        return self.heard / 100


class Faulty:
    """The first three to be reset fail. Each starts a process, and leaves its id in `folder`."""

    def __init__(self, folder, fault):
        self.folder, self.fault, self.number = Path(folder), fault, None

    def reset(self, **_):
        for self.number in count():
            with suppress(FileExistsError), open(self.folder / f"{self.number}.pid", "x") as file:
                file.write(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
                return

    def __call__(self, _):
        if self.number >= 3:
            return "x" * 10**6
        if self.fault == "raises":
            raise KeyError("planted")
        if self.fault == "exits":
            os._exit(3)
        while self.fault == "prints":
            print("noise " * 100)
        return time.sleep(600)

    def get_reward(self):
        return self.number

    def close(self):
        (self.folder / f"{self.number}.closed").touch()
        if self.number == 15:
            raise OSError("\x1b[2Jno board to clear")


class Loveless:
    pass


class Strict:
    """Pays for a move by its letters, and raises at one in three."""

    def reset(self, **_):
        self.move = ""

    def __call__(self, move):
        self.move = move
        if sum(move.encode()) % 3 == 0:
            raise ValueError("\x1b[2Jan illegal move")

    def get_reward(self):
        return 1 + sum(self.move.encode()) % 100


class Broken(Strict):
    def reset(self, **_):
        raise ConnectionError("the server is down")


class Kiosk:
    """Holds a session of a server that has `places` of them, and refuses as OpenEnv's client does.

    With `is_lazy` it asks for one only at its first tool call, as that client does too.
    """

    def __init__(self, folder, places, is_lazy=False):
        self.folder = Path(folder)
        self.places = places
        self.is_lazy = is_lazy
        self.session = None

    def reset(self, **_):
        self.total = random.randrange(10, 1000)
        if not self.is_lazy:
            self._connect()
        return f" Begin at {self.total}."

    def add(self, a: int, b: int) -> int:
        """Add two numbers to the total.

        Args:
            a: The first.
            b: The second.
        """
        self._connect()
        self.total += a + b
        return self.total

    def get_reward(self):
        return self.total / 1000

    def _connect(self):
        for place in range(0 if self.session else self.places):
            file = (self.folder / str(place)).open("w")
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.session = file
                break
        if not self.session:
            raise RuntimeError("Server error: Server at capacity (code: CAPACITY_REACHED)")


class Quiz:
    """Has its own tasks, from a generator that is seeded once, and speaks in content blocks."""

    def __init__(self):
        self.rng = random.Random(0)

    def reset(self, task=None, **_):
        self.number = self.rng.randrange(10**6) if task is None else int(task)
        self.heard = 0
        return [{"type": "text", "text": "Say "}, {"type": "text", "text": f"{self.number}."}]

    def __call__(self, text):
        self.heard = len(text)

    def get_reward(self):
        return self.heard / 10


def prompt_numbers(prompts, **_):
    """Reads a prompt as a reward for TRL would."""
    return [int(prompt[-1]["content"].removeprefix("Say ").rstrip(".")) / 1e6 for prompt in prompts]
