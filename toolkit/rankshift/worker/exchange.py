"""What travels in an update: gradients from trainers to owners, and weights once to each node.

schedule/traffic.py counts the same for the simulator.
"""

from collections import Counter
from itertools import accumulate

import torch

from rankshift.comm.tensor_group import Arrivals, TensorGroup
from rankshift.comm.world import World
from rankshift.config import Config
from rankshift.models.weights import Layout
from rankshift.offload.subgroups import Subgroup
from rankshift.train.trainer import Trainer


def _even_parts(size: int, trainers: tuple[int, ...]) -> dict[int, int]:
    """Cut `size` values into one part for each trainer, and return the parts' sizes."""
    return {rank: (size + at) // len(trainers) for at, rank in enumerate(trainers)}


class Exchange:
    def __init__(
        self,
        config: Config,
        world: World,
        tensors: TensorGroup,
        layout: Layout,
        subgroups: list[Subgroup],
        shards: int,
    ) -> None:
        self._world = world
        self._tensors = tensors
        self._layout = layout
        self._subgroups = subgroups
        self._shards = shards
        self._nothing = torch.empty(0, dtype=torch.int64 if config.reproducible else torch.float32)

    def gradients(self, trainer: Trainer, trainers: tuple[int, ...]) -> Arrivals:
        """Yield each subgroup that this rank owns, with the sum of the trainers' gradients."""
        me = self._world.rank
        subgroups = self._subgroups
        if not trainers:
            for subgroup in subgroups:
                if subgroup.owner == me:
                    yield subgroup, self._nothing.new_zeros(subgroup.size)
        elif len(trainers) == self._world.size and self._shards == 1:
            # No rank is a bystander, and NCCL's own sum knows the machine's links.
            sums = self._tensors.reduce_to_owners(subgroups, lambda s: trainer.gradient(s.span))
            for subgroup, total in sums:
                if subgroup.owner == me:
                    yield subgroup, total
        else:
            # In a round each trainer holds about one subgroup's values, and no owner comes twice.
            one_round = self._round if self._shards == 1 else self._round_of_shards
            for start in range(0, len(subgroups), len(trainers)):
                yield from one_round(subgroups[start : start + len(trainers)], trainer, trainers)

    def _round(
        self, subgroups: list[Subgroup], trainer: Trainer, trainers: tuple[int, ...]
    ) -> Arrivals:
        """Send these subgroups to their owners, and yield the one that this rank owns, if any."""
        values, to = self._joined({s.owner: self._part(s, trainer, trainers) for s in subgroups})
        own = next((s for s in subgroups if s.owner == self._world.rank), None)
        if own is None:
            self._tensors.swap(values, to, {})
        else:
            yield own, self._tensors.swap(values, to, _even_parts(own.size, trainers))

    def _part(
        self, subgroup: Subgroup, trainer: Trainer, trainers: tuple[int, ...]
    ) -> torch.Tensor:
        """The part of a subgroup's whole sum that this rank has, or gets from other trainers."""
        trains = self._world.rank in trainers
        values = trainer.gradient(subgroup.span) if trains else self._nothing
        if len(trainers) == 1:
            return values
        if not trains:
            return self._tensors.swap(values, {}, {})
        sizes = _even_parts(subgroup.size, trainers)
        own_size = sizes[self._world.rank]
        terms = self._tensors.swap(values, sizes, dict.fromkeys(trainers, own_size))
        return terms.view(len(trainers), own_size).sum(dim=0)

    def _round_of_shards(
        self, subgroups: list[Subgroup], trainer: Trainer, trainers: tuple[int, ...]
    ) -> Arrivals:
        """Like `_round`. The shard groups take turns, so an owner hears from one at a time."""
        me = self._world.rank
        size = self._shards
        shard_groups = [trainers[at : at + size] for at in range(0, len(trainers), size)]
        own = next((s for s in subgroups if s.owner == me), None)
        total = self._tensors.on_wire(self._nothing).new_zeros(own.size if own else 0)
        for turn in range(len(shard_groups)):
            senders = {
                subgroup.owner: shard_groups[(at // size + turn) % len(shard_groups)]
                for at, subgroup in enumerate(subgroups)
            }
            sent = [subgroup for subgroup in subgroups if me in senders[subgroup.owner]]
            values, to = self._joined({s.owner: trainer.gradient(s.span) for s in sent})
            if own is None:
                self._tensors.swap(values, to, {})
            else:
                self._add_shards(total, own, values, to, senders[me])
        if own is not None:
            yield own, total

    def _add_shards(
        self,
        total: torch.Tensor,
        own: Subgroup,
        values: torch.Tensor,
        to: dict[int, int],
        senders: tuple[int, ...],
    ) -> None:
        """Send `values`, and add what one shard group has of the subgroup `own` to its total."""
        shards = sorted(self._layout.shards(own.span, self._shards), key=lambda s: s.member)
        sizes = [shard.span.stop - shard.span.start for shard in shards]
        sources = Counter[int]()
        for shard, size in zip(shards, sizes, strict=True):
            sources[senders[shard.member]] += size
        received = self._tensors.swap(values, to, sources)
        for shard, size, end in zip(shards, sizes, accumulate(sizes), strict=True):
            start = shard.span.start - own.span.start
            total[start : start + size].add_(received[end - size : end])

    def _joined(self, parts: dict[int, torch.Tensor]) -> tuple[torch.Tensor, dict[int, int]]:
        """Empty the parts for each rank into one tensor, and return that with their sizes."""
        to = {rank: len(part) for rank, part in parts.items()}
        return torch.cat([parts.pop(rank) for rank in sorted(to)] or [self._nothing]), to

    def spread(self, weights: torch.Tensor) -> None:
        """Send each owner's subgroups to one rank of each other node, a node at a time."""
        me = self._world.rank
        nodes = self._world.ranks_by_node
        if len(nodes) == 1:
            return
        node_of = {}
        rank_on_node = {}
        for node, ranks in enumerate(nodes):
            for at, rank in enumerate(ranks):
                node_of[rank] = node
                rank_on_node[rank] = at

        def receiver(owner: int, shift: int) -> int:
            ranks = nodes[(node_of[owner] + shift) % len(nodes)]
            return ranks[rank_on_node[owner] % len(ranks)]

        for start in range(0, len(self._subgroups), self._world.size):
            # Rank r owns subgroup r of a round. In the last round some ranks may own none.
            of_round = self._subgroups[start : start + self._world.size]
            own_span = of_round[me].span if me < len(of_round) else slice(0)
            values = self._tensors.on_wire(weights[own_span])
            for shift in range(1, len(nodes)):
                coming = [
                    of_round[sender]
                    for sender in nodes[node_of[me] - shift]
                    if sender < len(of_round) and receiver(sender, shift) == me
                ]
                sources = {subgroup.owner: subgroup.size for subgroup in coming}
                received = self._tensors.swap(values, {receiver(me, shift): len(values)}, sources)
                for subgroup in coming:
                    weights[subgroup.span].copy_(received[: subgroup.size])
                    received = received[subgroup.size :]
