"""The `deepspeed` training backend: shards, of which ZeRO-3 gathers a layer at a time.

This is stage 3 as DeepSpeed runs it without an optimizer, so it never sees a gradient. The
workarounds are for the versions that `config/engines.py` names.
"""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.utils import set_z3_leaf_module

from rankshift.comm.shard_group import ShardGroup
from rankshift.models.module import Model
from rankshift.models.weights import Layout, Weights
from rankshift.train.gradients import GradientSum
from rankshift.train.holders import Compute, Holder, Root, Shard, ShardedWeights, hand_over
from rankshift.train.recompute import layers_of


def hold(model: Model, weights: Weights, shards: ShardGroup, total: GradientSum) -> Holder:
    return Zero3Weights(model.replica(weights), shards, total)


class Zero3Weights(ShardedWeights):
    def __init__(self, model: Model, shards: ShardGroup, total: GradientSum) -> None:
        _join_the_cell(model.device.torch)
        self._root = Root(model)
        largest_parameter = max(each.numel() for each in self._root.parameters())
        largest_layer = 0
        for layer in layers_of(model):
            # As a leaf it is gathered in one piece, whichever of its parts a rank then calls.
            set_z3_leaf_module(layer, True)
            largest_layer = max(largest_layer, sum(each.numel() for each in layer.parameters()))
        for name, parameter in model.parameters.items():
            hand_over(total, name, parameter)
        _FromTheStore(
            module=self._root,
            data_parallel_group=shards.group,
            dtype=model.module.dtype,
            # This would replace F.linear in the whole process, by one that rounds differently.
            mem_efficient_linear=False,
        )
        for buffer in self._root.buffers():
            buffer.data = buffer.to(model.device.torch)
        self._zero = DeepSpeedZeRoOffload(
            self._root,
            timers=None,
            ds_config=None,
            # One layer is gathered while the one before it computes.
            prefetch_bucket_size=largest_layer,
            # Without a limit, each call of a module outside the layers would gather one more ahead.
            max_live_parameters=largest_layer + max(largest_layer, largest_parameter),
            max_reuse_distance=0,
            # A parameter that stayed gathered would miss the next version.
            param_persistence_threshold=0,
        )
        trained = _own(model.parameters, model.layout, shards.index)
        super().__init__(model, trained, _own(model.frozen, model.base_layout, shards.index))

    @contextmanager
    def one_pass(self, compute: Compute) -> Iterator[torch.Tensor]:
        with torch.autograd.graph.saved_tensors_hooks(_without_the_weight, _with_the_weight):
            found = self._root(compute)
        yield found
        # A layer whose input needs no gradient is never told that its backward pass has ended.
        self._zero.partition_all_parameters()


class _FromTheStore(deepspeed.zero.Init):
    """Has each rank take its own shards from the store. DeepSpeed would broadcast all of them."""

    def _convert_to_zero_parameters(self, parameters: Any, **_: Any) -> None:
        for parameter in parameters:
            self._convert_to_deepspeed_param(parameter)
            parameter.partition()
            parameter.data = parameter.data.to(self.local_device)

    def _keep_in_fp32(self, module: torch.nn.Module) -> None:
        """Leave all parameters in the dtype that they have in the store."""


def _own(parameters: dict[str, Any], layout: Layout, index: int) -> list[Shard]:
    """Find this rank's shards. ZeRO-3 cuts a parameter into equal numbers of values."""
    own = []
    for name, parameter in parameters.items():
        span = layout.places[name][0]
        size = len(parameter.ds_tensor)
        start = min(span.start + index * size, span.stop)
        stop = min(start + size, span.stop)
        own.append(Shard(parameter.ds_tensor[: stop - start], slice(start, stop)))
    return own


class _WeightView(NamedTuple):
    """A view of a parameter, in a form that does not keep its gathered values alive."""

    parameter: torch.Tensor
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


def _without_the_weight(saved: torch.Tensor) -> torch.Tensor | _WeightView:
    """Autograd saves views of weights, which would keep the whole model gathered."""
    owner = saved if saved._base is None else saved._base
    if not hasattr(owner, "ds_id"):
        return saved.detach()
    offset = int(saved.storage_offset() - owner.storage_offset())
    return _WeightView(owner, saved.shape, saved.stride(), offset)


def _with_the_weight(saved: torch.Tensor | _WeightView) -> torch.Tensor:
    if not isinstance(saved, _WeightView):
        return saved
    values = saved.parameter.data
    return values.as_strided(saved.shape, saved.strides, values.storage_offset() + saved.offset)


def _join_the_cell(device: torch.device) -> None:
    """Tell DeepSpeed this rank's place in its cell, which is torch's default group already."""
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # DeepSpeed uses collectives that torch has renamed, and each call would say so.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # On a CPU, DeepSpeed would compile an all-reduce whose shared memory fits one cell only.
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
    # Ranks compare these counts, and in a program's earlier runs some may not have trained.
    deepspeed.zero.Init.param_id = 0
    DeepSpeedZeRoOffload._register_deepspeed_module.__defaults__[0][0] = 0
    os.environ["RANK"] = str(dist.get_rank())
    os.environ["WORLD_SIZE"] = str(dist.get_world_size())
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    deepspeed.init_distributed(dist.get_backend())
