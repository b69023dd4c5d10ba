"""The versions of the weights that are still needed, once for each node, in shared memory.

Step `t` ends by writing version `t + 1` over version `t - lag`. Only step `t` and earlier ones
sample from that, and all their samples exist by then, so no lock is needed. In `first_done` order
there is one version, which every engine takes right after the update that overwrites it.
"""

import mmap

import torch
from mpi4py import MPI

from rankshift.models.weights import PRETRAINED, Layout, Weights


class WeightStore:
    def __init__(
        self,
        node: MPI.Intracomm,
        layout: Layout,
        dtype: torch.dtype,
        slots: int,
        frozen: dict[str, Layout],
        has_interim: bool = False,
    ) -> None:
        """Allocate `slots` for versions, and one for each `frozen` model, which never changes."""
        self.layout = layout
        self.slots = slots
        changing_slots = slots + 1 if has_interim else slots
        sizes = [changing_slots * layout.elements]
        sizes += [each.elements for each in frozen.values()]
        size = sum(sizes) * dtype.itemsize
        own_part = size + mmap.PAGESIZE if node.rank == 0 else 0
        self._window = MPI.Win.Allocate_shared(own_part, comm=node)
        raw = torch.frombuffer(self._window.Shared_query(0)[0], dtype=torch.uint8)
        start = -raw.data_ptr() % mmap.PAGESIZE
        self.memory = raw[start : start + size].view(dtype)
        own, *others = self.memory.split(sizes)
        self._versions = own.view(-1, layout.elements)
        self.frozen: dict[str, Weights] = {}
        for name, flat in zip(frozen, others, strict=True):
            self.frozen[name] = Weights(PRETRAINED, flat, frozen[name])

    def __getitem__(self, version: int) -> Weights:
        return Weights(version, self._versions[version % self.slots], self.layout)

    def interim(self, update: int) -> Weights:
        """Return the weights that an update inside a step leaves. No version has their number."""
        return Weights(PRETRAINED - 1 - update, self._versions[self.slots], self.layout)

    def close(self) -> None:
        """Free the memory. No tensor that views the store may be read after this."""
        self._window.Free()
