"""vLLM and DeepSpeed each want torch's default process group for themselves, so they take turns.

A team's group is set aside when the team ends, and comes back with the same members. torch 2.13
has no public way to do that.
"""

import sys
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rankshift.comm.tensor_group import TensorGroup
from rankshift.schedule.messages import Team


class DefaultGroups:
    def __init__(self, tensors: TensorGroup, cell: tuple[int, ...]) -> None:
        self._tensors = tensors
        self._is_the_callers = dist.is_initialized()
        self._teams: dict[tuple[int, ...], Any] = {}
        self._of_engine: list[Any] = []
        """While a team has the default group, this holds the one that came before it."""
        if len(cell) > 1:
            self._make(f"cell {cell[0]}", cell)

    def use(self, team: Team | None) -> None:
        """Make a team's group the default one or, for None, bring back the one before it.

        The members wait for each other only the first time.
        """
        if not self._of_engine:
            self._of_engine = [dist.group.WORLD]
        if team is None:
            c10d._update_default_pg(self._of_engine.pop())
        elif team.members in self._teams:
            c10d._update_default_pg(self._teams[team.members])
        else:
            c10d._update_default_pg(None)
            # A group is named by this count, on which its members must agree.
            earlier_count = c10d._world.group_count
            c10d._world.group_count = 1000 + team.number
            self._make(f"team {team.number}", team.members)
            self._teams[team.members] = dist.group.WORLD
            c10d._world.group_count = earlier_count

    def end(self, members: tuple[int, ...]) -> None:
        """Destroy a team's group, which must not be in use.

        With NCCL this returns only when all members have called it.
        """
        dist.destroy_process_group(self._teams.pop(members))

    def end_teams(self) -> None:
        for members in sorted(self._teams):
            self.end(members)

    def close(self) -> None:
        if dist.is_initialized() and not self._is_the_callers:
            dist.destroy_process_group()

    def _make(self, name: str, members: tuple[int, ...]) -> None:
        # Each call would wrap the hook once more.
        hook = sys.excepthook
        self._tensors.make_default(name, members)
        sys.excepthook = hook
