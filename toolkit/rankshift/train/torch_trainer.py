"""The `torch` training backend: whole weights and a whole gradient on each trainer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rankshift.config import Config
from rankshift.models.module import Model
from rankshift.models.weights import Weights
from rankshift.storage.trajectories import Group
from rankshift.train import losses
from rankshift.train.batching import Piece, micro_batches
from rankshift.train.gradients import GradientSum
from rankshift.train.in_place import skip_dense_gradients
from rankshift.train.logprobs import completion_logprobs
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
            # transformers' own switch works only in training mode, which turns dropout on.
            for layer in model.module.modules():
                if isinstance(layer, GradientCheckpointingLayer):
                    layer.forward = partial(_recomputed, layer.forward)

    @property
    def gradient_scale(self) -> float:
        return self._sum.scale

    @property
    def device_weights(self) -> torch.Tensor | None:
        return self._model.device_weights

    def prefetch(self, weights: Weights, missing: Sequence[slice]) -> None:
        self._model.prefetch(weights, missing)

    def load(self, weights: Weights) -> None:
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
        self._model.device.release_cached_memory()

    def _backward(self, pieces: list[Piece]) -> None:
        samples = [pair for p in pieces for pair in zip(p.samples, p.advantages, strict=True)]
        sampled = self._model.tensor([lp for s, _ in samples for lp in s.logprobs], torch.float32)
        advantages = self._model.tensor([a for s, a in samples for _ in s.ids], torch.float32)
        logprobs = completion_logprobs(self._model, pieces, self._config.rollout.temperature)
        loss = losses.dapo(logprobs, sampled, advantages)
        # The scale is a power of two, so it changes no digit.
        (loss * self._sum.scale).backward()
        gaps = (logprobs.detach() - sampled).abs()
        part = Totals([loss.item()], [gaps.sum().item()], gaps.max().item(), len(gaps))
        self._totals = Totals.merge([self._totals, part])

    def _collect(self, name: str, parameter: torch.Tensor) -> None:
        # Each gradient leaves as soon as it is whole, so no sum is ever kept in bf16.
        if parameter.grad is not None:
            self._sum.add(name, parameter.grad)
            parameter.grad = None


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)
