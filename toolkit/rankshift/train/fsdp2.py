"""The `torch` training backend: whole weights, or shards of which FSDP2 gathers a layer at a time.

FSDP2 never sees a gradient. Each leaves the gathered parameter before FSDP2 would reduce it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from rankshift.comm.shard_group import ShardGroup
from rankshift.errors import JobError
from rankshift.models.module import Model
from rankshift.models.weights import Layout, Weights
from rankshift.train.gradients import GradientSum
from rankshift.train.holders import (
    Compute,
    Holder,
    Root,
    Shard,
    ShardedWeights,
    WholeWeights,
    hand_over,
)
from rankshift.train.recompute import layers_of


def hold(model: Model, weights: Weights, shards: ShardGroup, total: GradientSum) -> Holder:
    if shards.size == 1:
        return WholeWeights(model, total)
    return Fsdp2Weights(model.replica(weights), shards, total)


class Fsdp2Weights(ShardedWeights):
    def __init__(self, model: Model, shards: ShardGroup, total: GradientSum) -> None:
        # It takes a second to import, which a job without shards need not spend.
        from torch.distributed.fsdp import fully_shard

        self._shards = shards
        self._total = total
        self._root: Any = Root(model)
        trained = _paths(model.module, model.parameters)
        frozen = _paths(model.module, model.frozen)
        # FSDP2 uploads each parameter in place, and these would keep all of them on the device.
        model.parameters = {}
        model.frozen = {}
        mesh = DeviceMesh.from_group(shards.group, model.device.torch.type)
        for unit in [*layers_of(model), self._root]:
            fully_shard(unit, mesh=mesh)
            unit.register_forward_pre_hook(self._watch_gathered)
        self._sharded = dict(model.module.named_parameters())
        self._names = {id(self._sharded[path]): name for name, path in trained.items()}
        self._unwatched = self._places_by_unit(model)
        super().__init__(
            model, self._own(trained, model.layout), self._own(frozen, model.base_layout)
        )

    def _own(self, paths: dict[str, str], layout: Layout) -> list[Shard]:
        """Find this rank's shards. FSDP2 cuts a parameter into equal numbers of rows."""
        own = []
        for name, path in paths.items():
            span, shape = layout.places[name]
            parameter: Any = self._sharded[path]
            values = parameter.detach().to_local().view(-1)
            rows = -(-shape[0] // self._shards.size)
            start = span.start + self._shards.index * rows * shape[1:].numel()
            own.append(Shard(values, slice(start, start + len(values))))
        return own

    def _places_by_unit(self, model: Model) -> dict[torch.nn.Module, dict[str, str]]:
        """Give each unit its trained parameters: the layout's name, and the path inside it."""
        names = dict(self._names)
        places = {}
        # The root comes last, and gets those that are in no layer.
        for unit in [*layers_of(model), self._root]:
            own = [(path, each) for path, each in unit.named_parameters() if id(each) in names]
            places[unit] = {names.pop(id(each)): path for path, each in own}
        return places

    def _watch_gathered(self, unit: torch.nn.Module, _: Any) -> None:
        """Hook a unit's whole parameters, which FSDP2 makes at its first call and then keeps."""
        for name, path in self._unwatched.pop(unit, {}).items():
            hand_over(self._total, name, unit.get_parameter(path))

    @contextmanager
    def one_pass(self, compute: Compute) -> Iterator[torch.Tensor]:
        yield self._root(compute)
        # Without a backward pass the root would stay gathered, and miss the next `load`.
        self._root.reshard()
        if any(parameter.grad is not None for parameter in self._sharded.values()):
            raise JobError(
                f"the FSDP2 of torch {torch.__version__} has reduced a gradient that rankshift "
                "must sum itself. Use train.backend=deepspeed, or the torch of env/pins.txt."
            )


def _paths(module: torch.nn.Module, parameters: dict[str, torch.nn.Parameter]) -> dict[str, str]:
    """Give each of a layout's names its parameter's path in the module."""
    paths = {id(parameter): path for path, parameter in module.named_parameters()}
    return {name: paths[id(parameter)] for name, parameter in parameters.items()}
