"""The `torch` training backend: whole weights and a whole gradient on each trainer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from rankshift.algorithm.presets import Algorithm
from rankshift.config import Config
from rankshift.models.module import Model
from rankshift.models.weights import Weights
from rankshift.samples.group import Group
from rankshift.schedule.messages import Team
from rankshift.storage.code import Code
from rankshift.train.batching import Piece, micro_batches
from rankshift.train.gradients import GradientSum
from rankshift.train.in_place import skip_dense_gradients
from rankshift.train.logprobs import LogprobOptions, completion_logprobs
from rankshift.train.objective import Objective
from rankshift.train.trainer import Totals


class TorchTrainer:
    def __init__(
        self, model: Model, config: Config, code: Code, reference: Weights | None = None, *_: Any
    ) -> None:
        self._model = model
        self._config = config
        self._objective = Objective(Algorithm.of(config, code), code)
        self._totals = Totals()
        self._reference = reference
        self._weights: Weights | None = None
        # An adapter is small enough to be swapped for the reference's at each unit.
        self._reference_model = (
            model.replica(reference) if reference and not model.adapter else model
        )
        samples = config.rollout.prompts_per_step * config.rollout.samples_per_prompt
        max_terms = samples if config.reproducible else None
        on_host = 0.0
        if max_terms and config.offload.host_sum_fraction != "auto":
            on_host = config.offload.host_sum_fraction
        self._sum = GradientSum(model.layout, model.device, max_terms, on_host)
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
    def is_non_finite(self) -> bool:
        return self._sum.is_non_finite

    @property
    def model_with_device_copy(self) -> Model | None:
        return None if self._model.device_weights is None else self._model

    def load(self, weights: Weights, team: Team | None = None) -> None:
        self._model.load(weights)
        self._weights = weights

    def accumulate(self, groups: Sequence[Group], first: Weights | None = None) -> None:
        budget = self._config.train.micro_batch_tokens
        shares = self._model.shares_prompts
        batches = micro_batches(groups, self._objective.algorithm, budget, shares)
        if self._model.routing.replays and not shares:
            # A layer that is computed again must find its own pass's experts.
            batches = [[piece] for batch in batches for piece in batch]
        with self._model.device.same_bits(bool(self._config.reproducible)):
            fixed = {}
            if self._reference:
                fixed["reference"] = self._under(self._reference_model, self._reference, batches)
            if first:
                fixed["first"] = self._under(self._model, first, batches)
            for at, pieces in enumerate(batches):
                self._sum.begin()
                self._backward(pieces, {name: each[at] for name, each in fixed.items()})
                self._sum.check()

    @torch.no_grad()
    def _under(self, model: Model, weights: Any, batches: list[list[Piece]]) -> list[torch.Tensor]:
        """Compute each micro-batch's log-probabilities under other weights."""
        assert self._weights
        model.load(weights)
        options = LogprobOptions(self._config.rollout.temperature)
        found = [completion_logprobs(model, pieces, options)[:, 0] for pieces in batches]
        model.routing.finish()
        self._model.load(self._weights)
        return found

    def gradient(self, span: slice) -> torch.Tensor:
        return self._sum.take(span)

    def finish_step(self) -> Totals:
        self._sum.clear()
        totals = self._totals
        self._totals = Totals()
        return totals

    def disband(self, members: tuple[int, ...]) -> None:
        """Do nothing, since this backend forms no teams."""

    def sleep(self) -> None:
        self._sum.offload()
        for model in {self._model, self._reference_model}:
            model.release()

    def _backward(self, pieces: list[Piece], fixed: dict[str, torch.Tensor]) -> None:
        found = completion_logprobs(self._model, pieces, LogprobOptions.of(self._config))
        loss, totals = self._objective(pieces, found, fixed)
        # The scale is a power of two, so it changes no digit.
        (loss * self._sum.scale).backward()
        totals.loads = self._model.routing.finish()
        self._totals = Totals.merge([self._totals, totals])

    def _collect(self, name: str, parameter: torch.Tensor) -> None:
        # Each gradient leaves as soon as it is whole, so no sum is ever kept in bf16.
        if parameter.grad is not None:
            self._sum.add(name, parameter.grad)
            parameter.grad = None
