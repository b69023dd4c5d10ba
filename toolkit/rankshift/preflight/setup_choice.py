"""Settles each `auto` of a training setup: the fastest one for which the machine has room.

Fewer shards come first, since small cells wait less and move in finer steps. Next comes less
checkpointing. A part of the sum in host memory is the last resort: the CPU then adds to it in each
pass, which takes far longer than gathering a layer does.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from rankshift.config import Config
from rankshift.errors import InputError
from rankshift.models.shape import Shape
from rankshift.preflight.memory_parts import (
    FULL,
    Machine,
    MemoryParts,
    activations_on,
    gathered_bytes,
    total,
    weight_bytes,
)
from rankshift.preflight.splitting import Split, most_possible_ranks, named_split
from rankshift.schedule.cells import Cells
from rankshift.train.setup import TrainingSetup

# A pass may have this share of a GPU before samples are split. The rest is for the shards, the
# update and CUDA.
_SHARE_OF_A_PASS = 2 / 3
# Cells that leave spare ranks, or lie across the nodes' borders, count as so much larger.
_AWKWARD = 1.5
# The share of a memory that is not worth more shards, where no setup fits.
_NEGLIGIBLE = 0.01


def choose_setup(
    config: Config, shape: Shape, machine: Machine, environments: int, kept_split: Split | None
) -> TrainingSetup:
    """Choose what the config leaves open. The result may not fit, which the plan then says."""
    if config.eval.only:
        return TrainingSetup()
    counts = _possible_shards(config, machine.workers)
    longest = min(activations_on(machine, config, shape).longest_sample, shape.context)
    if kept_split:
        split = kept_split
    elif config.train.max_rank_tokens != "auto":
        split = named_split(config, shape, longest)
    else:
        ranks = _ranks_for_longest(config, shape, machine, longest)
        if not config.reproducible:
            # The longest sample may never come, so a job with too few ranks for it still starts.
            ranks = max(math.gcd(ranks, shards) for shards in counts)
        split = Split.evenly(longest, ranks)
    counts = [shards for shards in counts if shards % split.most_ranks == 0]
    if not counts:
        raise _too_few_shards(config, split, is_kept=kept_split is not None)
    return _Choice(config, shape, machine, environments).among(counts, split)


def _ranks_for_longest(config: Config, shape: Shape, machine: Machine, longest: int) -> int:
    """Return over how many GPUs the longest sample must go, with all else at its most frugal."""
    if not machine.has_gpus:
        return 1
    activations = activations_on(machine, config, shape)
    frugal = TrainingSetup(shards=2, activation_checkpointing="host")
    gathered = gathered_bytes(shape, weight_bytes(config, machine.has_gpus))
    room = _SHARE_OF_A_PASS * machine.planned_gpu_bytes - gathered
    ranks = 1
    while ranks < most_possible_ranks(shape):
        if activations.of_training(math.ceil(longest / ranks), frugal) <= room:
            break
        ranks *= 2
    return ranks


def _possible_shards(config: Config, workers: int) -> list[int]:
    """List the shard counts whose cells the job has ranks for, and its named trainers fill."""
    if config.train.shards != "auto":
        return [config.train.shards]
    counts = [1]
    if config.model.vision_tower == "trained":
        return counts
    for shards in range(2, workers + 1):
        cell = Cells(workers, shards, config.rollout.tensor_parallel).size
        if cell <= workers and not any(count % cell for count in config.ranks.named_trainers):
            counts.append(shards)
    return counts


def _too_few_shards(config: Config, split: Split, is_kept: bool) -> InputError:
    ranks = split.most_ranks
    cause = f"train.shards is {config.train.shards}"
    if config.train.shards == "auto":
        cause = "this job has no such number of trainers"
    remedy = "Raise train.max_rank_tokens, or lower data.max_prompt_tokens."
    if is_kept:
        remedy = "Another split would change the run's bits."
    return InputError(
        f"with train.max_rank_tokens={split.max_rank_tokens} the longest sample is split over "
        f"{ranks} ranks, so the shards must be a multiple of {ranks}, and {cause}. {remedy}"
    )


class _Choice:
    """Tries setups on one machine."""

    def __init__(self, config: Config, shape: Shape, machine: Machine, environments: int) -> None:
        self._config = config
        self._shape = shape
        self._machine = machine
        self._environments = environments

    def among(self, counts: list[int], split: Split) -> TrainingSetup:
        """Return the best setup with one of these shard counts."""
        options = [self._parts(setup) for setup in self._setups(counts, split)]
        options = [parts for parts in options if not self._overfills_the_host(parts)]
        setup = next((parts.setup for parts in options if self._excess(parts) <= 0), None)
        if setup is None:
            setup = self._with_sum_on_host(self._nearest(options))
        leaving = replace(setup, may_leave_in_mid_step=True)
        return leaving if self._has_room_to_leave(leaving) else setup

    def _setups(self, counts: list[int], split: Split) -> Iterator[TrainingSetup]:
        """Yield the setups from the best to the worst."""
        asked = self._config.offload.host_sum_fraction
        has_host_sum = self._machine.has_gpus and self._config.reproducible
        on_host = asked if has_host_sum and asked != "auto" else 0.0
        for shards in sorted(counts, key=self._felt_size):
            for checkpointing in self._kinds_of_checkpointing():
                yield TrainingSetup(
                    shards=shards,
                    activation_checkpointing=checkpointing,
                    max_rank_tokens=split.max_rank_tokens,
                    most_split_ranks=split.most_ranks,
                    host_sum_fraction=on_host,
                    may_leave_in_mid_step=False,
                )

    def _felt_size(self, shards: int) -> float:
        """Return the size of a cell, made larger by each way in which it suits the machine ill."""
        cells = Cells(self._machine.workers, shards, self._config.rollout.tensor_parallel)
        node = self._machine.ranks_per_node
        size: float = cells.size
        if cells.spare_ranks:
            size *= _AWKWARD
        if node % shards and shards % node:
            size *= _AWKWARD
        return size

    def _kinds_of_checkpointing(self) -> list[bool | Literal["host"]]:
        asked = self._config.train.activation_checkpointing
        if asked != "auto":
            return [asked]
        if self._machine.has_gpus and not self._machine.unified_bytes:
            return [False, True, "host"]
        return [False, True]

    def _parts(self, setup: TrainingSetup) -> MemoryParts:
        return MemoryParts(self._config, self._shape, self._machine, setup, self._environments)

    def _excess(self, parts: MemoryParts) -> float:
        """Return the bytes by which the trainers overfill their GPU or, without one, their node."""
        if self._machine.has_gpus:
            return total(parts.trainer) - FULL * parts.room
        return self._excess_on_the_host(parts)

    def _excess_on_the_host(self, parts: MemoryParts) -> float:
        return total(parts.host) - FULL * (self._machine.host_bytes or math.inf)

    def _overfills_the_host(self, parts: MemoryParts) -> bool:
        """Whether a setup would put the layers' inputs, unasked, on a host without room."""
        is_auto = self._config.train.activation_checkpointing == "auto"
        is_on_host = parts.setup.activation_checkpointing == "host"
        return is_auto and is_on_host and self._excess_on_the_host(parts) > 0

    def _nearest(self, options: list[MemoryParts]) -> MemoryParts:
        """Where nothing fits, return the best of the setups that come about equally near."""
        least = min(map(self._excess, options))
        machine = self._machine
        memory = max(0, options[0].room) if machine.has_gpus else machine.host_bytes or 0
        # A setup that is fuller than planned will do, as long as it fits at all.
        allowed = max((1 - FULL) * memory, least + _NEGLIGIBLE * memory)
        return next(parts for parts in options if self._excess(parts) <= allowed)

    def _with_sum_on_host(self, parts: MemoryParts) -> TrainingSetup:
        """Move as much of an exact sum to the host as the GPU has no room for."""
        is_auto = self._config.offload.host_sum_fraction == "auto"
        has_two_memories = self._machine.has_gpus and not self._machine.unified_bytes
        if not (self._config.reproducible and is_auto and has_two_memories):
            return parts.setup
        fraction = min(1.0, self._excess(parts) / parts.trainer["gradient sum"])
        return replace(parts.setup, host_sum_fraction=fraction)

    def _has_room_to_leave(self, setup: TrainingSetup) -> bool:
        """Whether the host can take the sums of cells that go to rollout before the update."""
        if not self._machine.has_gpus:
            return True
        parts = self._parts(setup)
        if "offloaded gradients~" not in parts.host:
            return True
        if self._machine.unified_bytes:
            return self._excess(parts) <= 0
        return self._excess_on_the_host(parts) <= 0
