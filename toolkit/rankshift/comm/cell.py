"""Ranks that hold one vLLM between them. The coordinator knows only the cell, by its number.

The leader gets its orders, and tells the others what to do: the same calls to their engines, and
their share of each training unit. A cell of one is a plain rank.
"""

from dataclasses import replace
from typing import Any

from rankshift.comm.mail import Call, Order, WorkerMail
from rankshift.comm.world import World, sleep_until
from rankshift.engines.engine import Progress, Request
from rankshift.errors import InputError
from rankshift.schedule.messages import Command, Disband, Train, Update


def check_places(world: World, size: int) -> None:
    for first in range(0, world.size, size):
        if len({place.node for place in world.places[first : first + size]}) > 1:
            raise InputError(
                f"rollout.tensor_parallel is {size}, and ranks {first} to {first + size - 1} are "
                f"not on one node. Give each node a multiple of {size} ranks, in blocks."
            )


def for_ranks(command: Command, size: int) -> Command:
    """A command with its cells spelled out as ranks."""

    def ranks(cells: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(cell * size + seat for cell in cells for seat in range(size))

    match command:
        case Update(trainers=trainers, samplers=samplers):
            return replace(command, trainers=ranks(trainers), samplers=ranks(samplers)[::size])
        case Train(team=team) if team:
            return replace(command, team=team._replace(members=ranks(team.members)))
        case Disband(members):
            return Disband(ranks(members))
    return command


class Cell:
    def __init__(self, world: World, size: int, mail: WorkerMail) -> None:
        self.number, seat = divmod(world.rank, size)
        self.members = tuple(range(self.number * size, (self.number + 1) * size))
        self.leads, self._mail = not seat, mail
        self._followers = self.members[1:] if self.leads else ()
        self._comm = world.comm.Split(self.number, seat)

    def tell(self, command: Command | Call) -> None:
        for rank in self._followers:
            self._mail.pass_on(rank, Order(command))

    def deal(self, command: Train, segments: tuple[bytes, ...]) -> tuple[bytes, ...]:
        """Returns this rank's own."""
        hands = 1 + len(self._followers)
        for seat, rank in enumerate(self._followers, 1):
            self._mail.pass_on(rank, Order(command, segments[seat::hands]))
        return segments[::hands]

    def meet(self) -> None:
        sleep_until(self._comm.Ibarrier().Test)

    def close(self) -> None:
        self._comm.Free()


class LeadingEngine:
    """The others make each call that changes the batch. Each loads and sleeps with its role."""

    def __init__(self, engine: Any, cell: Cell) -> None:
        self._engine, self._cell = engine, cell

    def add(self, request: Request) -> None:
        self._together("add", request)

    def step(self) -> Progress:
        return self._together("step")

    def take_back(self) -> Any:
        return self._together("take_back")

    def _together(self, method: str, *arguments: Any) -> Any:
        self._cell.tell(Call(method, arguments))
        return getattr(self._engine, method)(*arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)
