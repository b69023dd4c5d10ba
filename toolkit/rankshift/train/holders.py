"""What a training backend does: it holds the weights, whole or in shards, and nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NamedTuple

import torch

from rankshift.errors import JobError
from rankshift.models.module import Model
from rankshift.models.weights import Weights, fingerprint
from rankshift.train.gradients import GradientSum
from rankshift.train.in_place import skip_dense_gradients

Compute = Callable[[Model], torch.Tensor]


class Holder(ABC):
    """It hands each parameter's gradient to the sum, as soon as that is whole."""

    model: Model
    is_collective: bool
    """Whether the cell's ranks must make their passes together."""

    @abstractmethod
    def load(self, weights: Weights) -> None:
        """Compute with these weights from now on. No other rank is involved."""

    @abstractmethod
    def one_pass(self, compute: Compute) -> AbstractContextManager[torch.Tensor]:
        """Give the result of a forward pass. Its backward pass belongs inside the block."""

    @abstractmethod
    def release(self) -> None:
        """Give up the weights' device memory until the next `load`."""


def hand_over(total: GradientSum, name: str, parameter: torch.Tensor) -> None:
    """Have a parameter's gradient leave for the sum at once, so that none is added up in bf16."""
    parameter.register_post_accumulate_grad_hook(partial(_collect, total, name))


def _collect(total: GradientSum, name: str, parameter: torch.Tensor) -> None:
    if parameter.grad is not None:
        total.add(name, parameter.grad)
        parameter.grad = None


class WholeWeights(Holder):
    """All weights on this rank. The `torch` rollout engine computes with the same ones."""

    is_collective = False

    def __init__(self, model: Model, total: GradientSum | None = None) -> None:
        """Without a `total`, it makes no backward pass."""
        self.model = model
        if total is None:
            return
        for name, parameter in model.parameters.items():
            hand_over(total, name, parameter)
        if model.module.dtype == total.dtype:
            skip_dense_gradients(model.module, total.of)

    def load(self, weights: Weights) -> None:
        self.model.load(weights)

    @contextmanager
    def one_pass(self, compute: Compute) -> Iterator[torch.Tensor]:
        yield compute(self.model)

    def release(self) -> None:
        self.model.release()


class Root(torch.nn.Module):
    """The one outermost call that FSDP2 and ZeRO-3 each need."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.inner = model.module
        self._model = model

    def forward(self, compute: Compute) -> torch.Tensor:
        return compute(self._model)


class Shard(NamedTuple):
    """This rank's part of a parameter."""

    values: torch.Tensor
    """They are flat, and on the device."""
    span: slice
    """Where they lie in the flat weights."""


class ShardedWeights(Holder):
    """Each rank reads its own shards from its node's weight store.

    Other weights, such as the KL term's, take their place for a while and need no memory.
    """

    is_collective = True

    def __init__(self, model: Model, trained: list[Shard], frozen: list[Shard]) -> None:
        """The `frozen` shards are those of the model's own weights, under LoRA."""
        self.model = model
        self._trained = trained
        self._frozen = frozen
        self._version: int | None = None
        storages = [shard.values.untyped_storage() for shard in trained + frozen]
        self._storages = [(storage, storage.nbytes()) for storage in storages]

    def load(self, weights: Weights) -> None:
        if self._version is None:
            for storage, size in self._storages:
                if not storage.nbytes():
                    storage.resize_(size)
            if self.model.base:
                _fill(self._frozen, self.model.base)
        if weights.version != self._version:
            _fill(self._trained, weights)
            self._version = weights.version
        largest = max(self._trained, key=lambda shard: len(shard.values))
        if fingerprint(largest.values) != fingerprint(weights.flat[largest.span]):
            raise JobError(f"this rank's shard is not that of version {weights.version}.")

    def release(self) -> None:
        # The library keeps its tensors, and so need not shard the model anew.
        for storage, _ in self._storages:
            storage.resize_(0)
        self._version = None


def _fill(shards: list[Shard], weights: Weights) -> None:
    for values, span in shards:
        values.copy_(weights.flat[span], non_blocking=True)
