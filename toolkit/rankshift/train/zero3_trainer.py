"""The `deepspeed` training backend: ZeRO-3 shards weights and gradients over a team of trainers.

DeepSpeed only computes here. It never steps, and holds no optimizer state. Every workaround below
is for DeepSpeed 0.19.9 and 0.20.4, the versions that this file is tested with.
"""

import gc
import inspect
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.utils import groups as deepspeed_groups
from deepspeed.utils import safe_get_local_grad

from rankshift.algorithm.presets import Algorithm
from rankshift.config import Config
from rankshift.errors import JobError
from rankshift.models.module import Model
from rankshift.models.shape import zero3_bucket
from rankshift.models.weights import Weights, fingerprint
from rankshift.samples.group import Group
from rankshift.schedule.messages import Team
from rankshift.storage.code import Code
from rankshift.train.batching import Piece, micro_batches
from rankshift.train.logprobs import LogprobOptions, completion_logprobs
from rankshift.train.objective import Objective
from rankshift.train.trainer import Totals

# What a trainer computes when it has run out of work and its team has not.
_FILLER = [Piece.filler()]


class _Root(torch.nn.Module):
    """The one outermost call that ZeRO-3 needs, in which all ranks make the same layer calls."""

    def __init__(self, model: Model, options: LogprobOptions) -> None:
        super().__init__()
        self.inner = model.module
        self._model = model
        self._options = options
        # torch's own linear saves a view of the gathered weight, which would keep it all alive.
        for layer in self.modules():
            if type(layer) is torch.nn.Linear:
                layer.forward = partial(_sharded_linear, layer)  # type: ignore[method-assign]

    def forward(self, pieces: list[Piece]) -> torch.Tensor:
        return completion_logprobs(self._model, pieces, self._options)


def _sharded_linear(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    return zero3_linear_wrap(inputs, layer.weight, layer.bias)


class Zero3Trainer:
    gradient_scale = 1.0
    is_non_finite = False
    model_with_device_copy = None

    def __init__(
        self,
        model: Model,
        config: Config,
        code: Code,
        reference: Weights | None,
        form_group: Callable[[Team | None], None],
    ) -> None:
        """`form_group` makes a team torch's default process group, the only one ZeRO-3 can use."""
        self._template = model
        self._config = config
        self._form_group = form_group
        self._objective = Objective(Algorithm.of(config, code), code)
        self._reference = reference
        self._engine: Any = None
        self._parameters: dict[str, Any] = {}
        self._team: Team | None = None
        self._weights: Weights | None = None
        self._totals = Totals()
        self._has_gradient = False
        deepspeed.utils.logger.setLevel(logging.ERROR)
        # DeepSpeed uses collectives that torch has renamed, and each call would say so.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
        # On a CPU, DeepSpeed would compile an all-reduce whose shared memory fits one team only.
        vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None

    def load(self, weights: Weights, team: Team | None = None) -> None:
        assert team
        if team != self._team:
            self.sleep()
            self._build(weights, team)
        elif self._weights and weights.version != self._weights.version:
            self._fill(weights)
        self._weights = weights
        parameter, span = max(self._shards(), key=lambda shard: shard[1].stop - shard[1].start)
        held = parameter.ds_tensor[: span.stop - span.start]
        if fingerprint(held) != fingerprint(weights.flat[span]):
            raise JobError(f"DeepSpeed's shard is not that of version {weights.version}.")

    def accumulate(self, groups: Sequence[Group], first: Weights | None = None) -> None:
        budget = self._config.train.micro_batch_tokens
        shares = self._template.shares_prompts
        batches = micro_batches(groups, self._objective.algorithm, budget, shares)
        if not shares:
            batches = [[piece] for batch in batches for piece in batch]
        most = self._template.tensor([len(batches)])
        dist.all_reduce(most, dist.ReduceOp.MAX)
        batches += [_FILLER] * (int(most) - len(batches))
        fixed = {}
        if self._reference:
            fixed["reference"] = self._under(self._reference, batches)
        if first:
            fixed["first"] = self._under(first, batches)
        for at, pieces in enumerate(batches):
            logprobs = self._engine(pieces)
            loss = 0 * logprobs.sum()
            totals = Totals()
            if pieces is not _FILLER:
                own = {name: each[at] for name, each in fixed.items()}
                loss, totals = self._objective(pieces, logprobs, own)
            self._engine.backward(loss, scale_wrt_gas=False)
            loads = self._engine.module.inner.routing.finish()
            totals.loads = None if pieces is _FILLER else loads
            self._totals = Totals.merge([self._totals, totals])
        self._has_gradient = True

    def _under(self, weights: Weights, batches: list[list[Piece]]) -> list[torch.Tensor]:
        """Compute each micro-batch's log-probabilities under other weights.

        Those take the shards' place for a moment, and so need no memory of their own.
        """
        assert self._weights
        self._fill(weights)
        with torch.no_grad():
            found = [self._engine(pieces)[:, 0] for pieces in batches]
        self._fill(self._weights)
        return found

    def _fill(self, weights: Weights) -> None:
        self._engine.empty_partition_cache()
        for parameter, span in self._shards():
            parameter.ds_tensor[: span.stop - span.start].copy_(weights.flat[span])

    def gradient(self, span: slice) -> torch.Tensor:
        parts = [torch.empty(0, device=self._template.device.torch)]
        size = dist.get_world_size()
        for name, member, own, offset in self._template.layout.shards(span, size):
            if member == dist.get_rank():
                held = safe_get_local_grad(self._parameters[name])
                parts.append(held[offset : offset + own.stop - own.start])
        # DeepSpeed has taken the mean over the team.
        return torch.cat(parts).mul_(size)

    def finish_step(self) -> Totals:
        if self._has_gradient:
            # The next backward pass then overwrites the sum.
            self._engine.optimizer.zero_grad()
        totals = self._totals
        self._totals = Totals()
        self._has_gradient = False
        return totals

    def disband(self, members: tuple[int, ...]) -> None:
        if self._team and self._team.members == members:
            self.sleep()

    def sleep(self) -> None:
        # A team stays together until its update, so there is no sum to keep.
        if self._engine is not None:
            self._engine.destroy()
            self._engine = None
            self._parameters = {}
            self._team = None
            self._form_group(None)
            _let_go_of_engines()
            gc.collect()
            self._template.device.release_cached_memory()

    def _shards(self) -> Iterator[tuple[Any, slice]]:
        """Yield each parameter, and the span of the flat weights that this rank holds of it."""
        rank = dist.get_rank()
        for name, parameter in self._parameters.items():
            place = self._template.layout.places[name][0]
            size = parameter.ds_tensor.numel()
            start = min(place.start + rank * size, place.stop)
            yield parameter, slice(start, min(start + size, place.stop))

    def _build(self, weights: Weights, team: Team) -> None:
        self._form_group(team)
        _forget_earlier_teams(self._template.device.torch)
        model = self._template.replica(weights)
        root = _Root(model, LogprobOptions.of(self._config))
        if self._config.train.activation_checkpointing:
            model.recompute_layers()
        settings = _settings(weights.flat.dtype, model.base_layout.elements)
        with mock.patch.object(deepspeed.zero.Init, "_convert_to_zero_parameters", _take_shards):
            deepspeed.zero.Init(module=root, config_dict_or_path=settings)
        for buffer in root.buffers():
            buffer.data = buffer.to(model.device.torch)
        # ZeRO-3 computes gradients only beside an optimizer.
        idle = torch.optim.SGD(model.parameters.values(), lr=0)
        with (
            mock.patch.multiple(DeepSpeedZeroOptimizer_Stage3, **_WITHOUT_MASTERS),
            # Only a step needs the shards in one buffer, and they would go there by the host.
            mock.patch("deepspeed.runtime.zero.stage3.defragment", _nothing),
            # Each parameter would be gathered to get its hook, which torch does not require.
            mock.patch.object(deepspeed.zero.Init, "_all_gather", _nothing),
        ):
            self._engine, *_ = deepspeed.initialize(model=root, optimizer=idle, config=settings)
        self._parameters = model.parameters
        self._team = team


def _take_shards(zero: Any, parameters: Any, **_: Any) -> None:
    """Have each member read its own shards from the store.

    DeepSpeed would upload all of them, and broadcast them.
    """
    for parameter in parameters:
        if hasattr(parameter, "ds_id"):
            continue
        zero._convert_to_deepspeed_param(parameter)
        parameter.partition()
        parameter.data = parameter.data.to(zero.local_device)


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _empty_masters(zero: Any) -> None:
    zero.fp32_partitioned_groups_flat += [torch.empty(0) for _ in zero.fp16_groups]


# For an optimizer that never steps, ZeRO-3 would make fp32 weights and a gradient for them. That
# would raise the peak from 6 bytes for each parameter of the shard to 10.
_WITHOUT_MASTERS: dict[str, Any] = {
    "_create_fp32_partitions": _empty_masters,
    "_set_fp16_partitioned_groups_flat": _nothing,
    "initialize_optimizer_states": _nothing,
}


def _let_go_of_engines() -> None:
    """Clear a stack and a cache that would keep every engine's shards and groups alive."""
    parameter_offload.FWD_MODULE_STACK.clear()
    wrapped = PartitionedParameterCoordinator._PartitionedParameterCoordinator__params_to_release
    inner = inspect.getclosurevars(wrapped).nonlocals["func"]
    # In DeepSpeed 0.19 all engines share this cache. In 0.20.4 each has its own.
    if hasattr(inner, "cache_clear"):
        inner.cache_clear()


def _forget_earlier_teams(device: torch.device) -> None:
    """Reset the globals in which DeepSpeed keeps one world for a process's life."""
    rank = dist.get_rank()
    size = dist.get_world_size()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(device.index or 0))
    deepspeed_groups.mpu = None
    deepspeed.comm.comm.cdb = None
    # It would make a second communicator of the same ranks.
    deepspeed_groups._WORLD_GROUP = dist.group.WORLD
    # Members compare these counts, and may have been in different numbers of teams.
    deepspeed.zero.Init.param_id = 0
    parameter_offload.DeepSpeedZeRoOffload._register_deepspeed_module.__defaults__[0][0] = 0
    deepspeed.init_distributed(dist.get_backend())


def _settings(dtype: torch.dtype, parameters: int) -> dict[str, Any]:
    bucket = zero3_bucket(parameters)
    return {
        "train_micro_batch_size_per_gpu": 1,
        # The step's end is ours to decide, so DeepSpeed must never think that it has come.
        "gradient_accumulation_steps": 2**30,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": bucket,
            "stage3_prefetch_bucket_size": bucket,
            "stage3_max_live_parameters": 2 * bucket,
            "stage3_max_reuse_distance": 2 * bucket,
            # A parameter that stayed gathered would miss the next version.
            "stage3_param_persistence_threshold": 0,
            # This would replace F.linear in the whole process. `_Root` does it for our layers.
            "memory_efficient_linear": False,
        },
    }
