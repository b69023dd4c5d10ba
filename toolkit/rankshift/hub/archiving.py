"""Has each node write its own part of a step's archives, and writes the index of the parts."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from rankshift.comm.messages import Address, Archive, ScoredGroup
from rankshift.storage import archives


class ArchiveContents(NamedTuple):
    path: Path
    filed_under: int
    """The step that the archive gives its groups."""
    groups: list[ScoredGroup]


class Archiving:
    def __init__(self, ranks_by_node: list[list[int]]) -> None:
        self._node_of = {rank: node for node, ranks in enumerate(ranks_by_node) for rank in ranks}
        # A node's last rank, since the first node's first one is the hub's.
        self._writers = [ranks[-1] for ranks in ranks_by_node]

    def errands(self, step: int, contents: ArchiveContents) -> list[tuple[int, Archive]]:
        """For each node that holds one of the groups: its writer, and what that must write."""
        addresses = defaultdict[int, dict[int, Address]](dict)
        for position, group in enumerate(contents.groups):
            addresses[self._node_of[group.address.rank]][position] = group.address
        errands = []
        for node, own in addresses.items():
            path = archives.part_of(contents.path, node) if self._has_parts else contents.path
            errands.append((self._writers[node], Archive(step, path, contents.filed_under, own)))
        return errands

    def commit(self, contents: ArchiveContents) -> None:
        """Call it when all its errands are done."""
        if not self._has_parts:
            return
        headings = [
            group.summary.heading._replace(step=contents.filed_under, position=position)
            for position, group in enumerate(contents.groups)
        ]
        nodes = [self._node_of[group.address.rank] for group in contents.groups]
        archives.write_index(contents.path, headings, nodes)

    @property
    def _has_parts(self) -> bool:
        return len(self._writers) > 1
