"""This rank's place in its cell, and in its engine. See schedule/cells.py for both.

An engine's first rank leads it. That rank gets the coordinator's commands, and tells the others.
"""

from dataclasses import replace

import torch.distributed as dist

from rankshift.comm.mail import WorkerMail
from rankshift.comm.messages import Message
from rankshift.comm.world import World, sleep_until
from rankshift.errors import InputError
from rankshift.schedule.cells import Cells
from rankshift.schedule.messages import Command, Update


def check_places(world: World, size: int) -> None:
    """Refuse a job in which an engine of this size would span nodes."""
    for first in range(0, world.size, size):
        if len({place.node for place in world.places[first : first + size]}) > 1:
            raise InputError(
                f"rollout.tensor_parallel is {size}, and ranks {first} to {first + size - 1} are "
                f"not on one node. Give each node a multiple of {size} ranks, in blocks."
            )


def for_ranks(command: Command, cells: Cells) -> Command:
    """Return a command with its engines spelled out as ranks."""
    if not isinstance(command, Update):
        return command
    trainers = [rank for engine in command.trainers for rank in cells.engine_ranks(engine)]
    leaders = [cells.engine_ranks(engine)[0] for engine in command.samplers]
    return replace(command, trainers=tuple(trainers), samplers=tuple(leaders))


class Cell:
    def __init__(self, world: World, cells: Cells, mail: WorkerMail) -> None:
        self.members = cells.around(world.rank)
        self.seat = self.members.index(world.rank)
        self.is_spare = world.rank < cells.spare_ranks
        self.engine = world.rank // cells.tensor_parallel
        leader, *others = cells.engine_ranks(self.engine)
        self.leads = world.rank == leader
        self._followers = others if self.leads else []
        self._mail = mail
        self._comm = world.comm.Split(self.members[0], self.seat)
        self._found_a_default_group = dist.is_initialized()

    def tell(self, message: Message) -> None:
        """Pass a message on to the engine's other ranks, if this one leads it."""
        for rank in self._followers:
            self._mail.pass_on(rank, message)

    def meet(self) -> None:
        """Wait until all of the cell's ranks have called this."""
        sleep_until(self._comm.Ibarrier().Test)

    def close(self) -> None:
        """End the default group too, whether the job or vLLM has made it."""
        if dist.is_initialized() and not self._found_a_default_group:
            dist.destroy_process_group()
        self._comm.Free()
