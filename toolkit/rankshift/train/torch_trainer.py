"""The `torch` training backend: whole weights and a whole gradient on each trainer."""

from collections.abc import Sequence
from functools import partial

import torch

from rankshift.config import Config
from rankshift.models.module import Model
from rankshift.models.weights import Weights
from rankshift.schedule.messages import Team
from rankshift.storage.trajectories import Group
from rankshift.train.batching import Piece, micro_batches
from rankshift.train.gradients import GradientSum
from rankshift.train.in_place import skip_dense_gradients
from rankshift.train.logprobs import completion_logprobs
from rankshift.train.micro_batch import loss_of
from rankshift.train.trainer import Totals


class TorchTrainer:
    def __init__(self, model: Model, config: Config) -> None:
        self._model, self._config, self._totals = model, config, Totals()
        samples = config.rollout.prompts_per_step * config.rollout.samples_per_prompt
        max_terms = samples if config.reproducible else None
        self._sum = GradientSum(model.layout, model.device, max_terms)
        for name, parameter in model.parameters.items():
            parameter.register_post_accumulate_grad_hook(partial(self._collect, name))
        if model.module.dtype == self._sum.dtype:
            skip_dense_gradients(model.module, self._sum.of)
        if config.train.activation_checkpointing:
            model.recompute_layers()

    @property
    def gradient_scale(self) -> float:
        return self._sum.scale

    @property
    def device_weights(self) -> torch.Tensor | None:
        return self._model.device_weights

    def prefetch(self, weights: Weights, missing: Sequence[slice]) -> None:
        self._model.prefetch(weights, missing)

    def load(self, weights: Weights, team: Team | None = None) -> None:
        self._model.load(weights)

    def accumulate(self, groups: Sequence[Group]) -> None:
        for pieces in micro_batches(groups, self._config.train.micro_batch_tokens):
            self._backward(pieces)

    def gradient(self, span: slice) -> torch.Tensor:
        return self._sum.take(span)

    def finish_step(self) -> Totals:
        self._sum.clear()
        totals, self._totals = self._totals, Totals()
        return totals

    def sleep(self) -> None:
        self._sum.park()
        self._model.release()

    def _backward(self, pieces: list[Piece]) -> None:
        logprobs = completion_logprobs(self._model, pieces, self._config.rollout.temperature)
        loss, totals = loss_of(pieces, logprobs)
        # The scale is a power of two, so it changes no digit.
        (loss * self._sum.scale).backward()
        self._totals = Totals.merge([self._totals, totals])

    def _collect(self, name: str, parameter: torch.Tensor) -> None:
        # Each gradient leaves as soon as it is whole, so no sum is ever kept in bf16.
        if parameter.grad is not None:
            self._sum.add(name, parameter.grad)
            parameter.grad = None
