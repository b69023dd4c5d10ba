"""What a function and a command have in common, as forms of an agent."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

Scores = dict[str, float | None]


class AgentFailedError(Exception):
    """That costs its sample, and the job goes on."""

    def __init__(self, cause: str, is_by_chance: bool = False) -> None:
        super().__init__(cause)
        self.is_by_chance = is_by_chance
        """Whether the clock or the machine has decided it."""


class Run(NamedTuple):
    """One episode's agent. Both calls block, and each may come from any thread."""

    wait: Callable[[], Scores]
    end: Callable[[], None]
    """It leaves no process behind."""


class Program(Protocol):
    def warm_up(self, key: str) -> None:
        """It is called before any `start`, with a key whose calls are answered at once."""

    def start(self, columns: dict[str, Any], key: str, seed: int) -> Run: ...

    def stop(self) -> None:
        """End all runs, and start no more."""

    def close(self) -> None:
        """Call it when no thread is left that could be using a run."""
