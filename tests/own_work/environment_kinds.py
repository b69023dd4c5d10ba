"""Small classes for TRL's protocol, each of which keeps or shows its task in another way."""

import asyncio
import itertools
import random
import time

import numpy as np
import torch

TASKS = [f"task {number}" for number in range(1000)]
SEEDED = random.Random(0)
UNSEEDED = np.random.default_rng()
SERVED = 0


class SamplingParams:
    def __init__(self, source):
        self.source = source
        self.parts = {"deep": [random.Random(0)]}
        self.generator = np.random.default_rng(0)
        self.legacy = np.random.RandomState(0)
        self.tensors = torch.Generator().manual_seed(0)
        if source == "seeded random":
            random.seed(0)
        if source == "seeded numpy":
            np.random.seed(0)

    def reset(self, **_):
        draws = {
            "nested": self.parts["deep"][0].random,
            "generator": self.generator.random,
            "legacy": self.legacy.rand,
            "torch": lambda: torch.rand(1).item(),
            "torch generator": lambda: torch.rand(1, generator=self.tensors).item(),
            "module": SEEDED.random,
            "unseeded module": UNSEEDED.random,
            "random": random.random,
            "seeded random": random.random,
            "seeded numpy": np.random.rand,
        }
        return str(draws[self.source]())


class SeedsItself:
    """Builds a world that all episodes share, and takes each task from its row."""

    def __init__(self):
        self.rng = random.Random(0)
        self.world = self.rng.random()

    def reset(self, seed, **_):
        self.rng.seed(seed)
        return f"{self.world} {self.rng.random()}"


class Counting:
    def __init__(self):
        self.index = 0

    def reset(self, **_):
        if self.index == len(TASKS):
            self.index = 0
        self.index += 1
        return TASKS[self.index - 1]

    def get_reward(self):
        return 0


class Cycling(Counting):
    """The model is not told its task."""

    def __init__(self):
        self.tasks = itertools.cycle(TASKS)

    def reset(self, **_):
        self._choose()
        return "Guess."

    def _choose(self):
        self.secret = next(self.tasks)


class Popping(Counting):
    def __init__(self):
        self.tasks = list(TASKS)

    def reset(self, **_):
        return self.tasks.pop()


class Global(Counting):
    def reset(self, **_):
        global SERVED
        SERVED = SERVED + 1
        return TASKS[SERVED]


class KeepsStatistics(Counting):
    def reset(self, **_):
        self.index += 1
        self.board = [0] * 9
        return "Your move."


class CountsAndDraws(Counting):
    def reset(self, **_):
        self.index += 1
        return f"Round {self.index}: {random.choice('ab')}"


class NotesItsResets(Counting):
    def __init__(self, path):
        self.path = path

    def reset(self, **_):
        with open(self.path, "a") as file:
            file.write("reset\n")


class Targeted(Counting):
    def reset(self, target, **_):
        return target


class Showing:
    def reset(self, shown):
        self.shown = shown
        return shown

    def __call__(self, _):
        return self.shown

    def look(self) -> list:
        """Look again."""
        return self.shown


class Heartbeat:
    """Scores the longest time for which its event loop has stood still."""

    async def reset(self):
        self.beats = [time.monotonic()]
        self.task = asyncio.create_task(self._beat())

    async def _beat(self):
        while True:
            await asyncio.sleep(0.01)
            self.beats.append(time.monotonic())

    def get_reward(self):
        return max(np.diff([*self.beats, time.monotonic()]))


def main():
    class Inner:
        pass

    return Inner


BY_NAME = {"counting": Counting}
