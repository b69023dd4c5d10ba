"""Ranks that hold one vLLM between them. The coordinator knows only the cell, by its number.

The leader gets its orders, and tells the others what to do: the same calls to their engines, and
their share of each training unit. A cell of one is a plain rank.
"""

from dataclasses import replace

from rankshift.comm.mail import WorkerMail
from rankshift.comm.messages import Address, EngineCall, Message
from rankshift.comm.world import World, sleep_until
from rankshift.errors import InputError
from rankshift.schedule.messages import Command, Disband, Train, Update


def check_places(world: World, size: int) -> None:
    """Refuse a job in which a cell of this size would span nodes."""
    for first in range(0, world.size, size):
        if len({place.node for place in world.places[first : first + size]}) > 1:
            raise InputError(
                f"rollout.tensor_parallel is {size}, and ranks {first} to {first + size - 1} are "
                f"not on one node. Give each node a multiple of {size} ranks, in blocks."
            )


def for_ranks(command: Command, size: int) -> Command:
    """Return a command with its cells spelled out as ranks."""

    def ranks(cells: tuple[int, ...]) -> tuple[int, ...]:
        found: list[int] = []
        for cell in cells:
            found += range(cell * size, (cell + 1) * size)
        return tuple(found)

    match command:
        case Update(trainers=trainers, samplers=samplers):
            leaders = tuple(cell * size for cell in samplers)
            return replace(command, trainers=ranks(trainers), samplers=leaders)
        case Train(team=team) if team:
            return replace(command, team=team._replace(members=ranks(team.members)))
        case Disband(members):
            return Disband(ranks(members))
    return command


class Cell:
    """This rank's cell. Its first rank leads it."""

    def __init__(self, world: World, size: int, mail: WorkerMail) -> None:
        self.number, index = divmod(world.rank, size)
        self.members = tuple(range(self.number * size, (self.number + 1) * size))
        self.leads = index == 0
        self._mail = mail
        self._followers = self.members[1:] if self.leads else ()
        self._comm = world.comm.Split(self.number, index)

    def tell(self, command: Command | EngineCall) -> None:
        """Pass a command on to the cell's other ranks, if this one leads it."""
        for rank in self._followers:
            self._mail.pass_on(rank, Message(command))

    def deal(self, command: Train, groups: tuple[Address, ...]) -> tuple[Address, ...]:
        """Send each follower its share of these groups, and return this rank's own."""
        shares = 1 + len(self._followers)
        for index, rank in enumerate(self._followers, 1):
            self._mail.pass_on(rank, Message(command, groups[index::shares]))
        return groups[::shares]

    def meet(self) -> None:
        """Wait until all of the cell's ranks have called this."""
        sleep_until(self._comm.Ibarrier().Test)

    def close(self) -> None:
        self._comm.Free()
