"""The ranks that hold one model between them, and their process groups, which are made once."""

from collections.abc import Sequence

import torch
import torch.distributed as dist


def connect(group: dist.ProcessGroup, device: torch.device) -> None:
    """Use a new group once, with a tensor on this rank's device.

    If a library's barrier came first, torch would guess the GPU. NCCL also takes its memory now,
    before a rollout engine measures what is free.
    """
    dist.all_reduce(torch.zeros(1, device=device), group=group)


class ShardGroup:
    """Neighbouring ranks of a cell. The cell is torch's default group."""

    def __init__(
        self,
        nodes: Sequence[str] = (),
        size: int = 1,
        most_split_ranks: int = 1,
        device: torch.device | None = None,
    ) -> None:
        """`nodes` has the node of each rank of the cell. All of those ranks call this together.

        Without `nodes` it is one rank on its own, which needs no process group.
        """
        self.size = size
        self.index = dist.get_rank() % size if size > 1 else 0
        self.per_node = _ranks_per_node(nodes, size)
        """How many of its ranks share each node. Where they are unequal, it divides each number."""
        self._device = device or torch.device("cpu")
        self._neighbours: dict[int, dist.ProcessGroup] = {}
        if not nodes:
            return
        counts = {size} | {2**power for power in range(1, most_split_ranks.bit_length())}
        if 1 < self.per_node < size:
            counts.add(self.per_node)
            firsts = [rank for rank in range(len(nodes)) if rank % size < self.per_node]
            ends = [first - first % size + size for first in firsts]
            columns = [range(a, b, self.per_node) for a, b in zip(firsts, ends, strict=True)]
            self.across_nodes = self._make(columns)
            """Its ranks that have this one's place on their nodes."""
        for count in sorted(counts):
            firsts = list(range(0, len(nodes), count))
            self._neighbours[count] = self._make([range(at, at + count) for at in firsts])

    @property
    def group(self) -> dist.ProcessGroup:
        return self._neighbours[self.size]

    @property
    def on_the_node(self) -> dist.ProcessGroup:
        return self._neighbours[self.per_node]

    def neighbours(self, count: int) -> dist.ProcessGroup:
        """Return the group of so many ranks that compute a split micro-batch with this one."""
        return self._neighbours[count]

    def _make(self, parts: list[range]) -> dist.ProcessGroup:
        """Cut the cell into these parts, and return the group of this rank's."""
        if len(parts) == 1:
            assert dist.group.WORLD
            return dist.group.WORLD
        own, _ = dist.new_subgroups_by_enumeration([list(part) for part in parts])
        assert isinstance(own, dist.ProcessGroup)
        connect(own, self._device)
        return own


def _ranks_per_node(nodes: Sequence[str], size: int) -> int:
    """Return the longest run of ranks that is on one node, wherever in the cell it is taken."""
    for count in range(size, 1, -1):
        runs = [nodes[at : at + count] for at in range(0, len(nodes), count)]
        if size % count == 0 and all(len(set(run)) == 1 for run in runs):
            return count
    return 1
