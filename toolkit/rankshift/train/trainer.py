"""Turns micro-batches into a sum of gradients, whichever backend holds the weights.

It holds no optimizer state and never divides.
"""

import pkgutil
from collections.abc import Sequence
from functools import partial

import torch

from rankshift.algorithm.presets import Algorithm
from rankshift.comm.shard_group import ShardGroup
from rankshift.config import Config
from rankshift.errors import InputError
from rankshift.models.module import Model
from rankshift.models.weights import Weights
from rankshift.storage.code import Code
from rankshift.train.batching import Piece
from rankshift.train.cut import Pass
from rankshift.train.gradients import GradientSum
from rankshift.train.holders import Holder, WholeWeights
from rankshift.train.logprobs import LogprobOptions, completion_logprobs
from rankshift.train.objective import Objective
from rankshift.train.recompute import recompute_layers
from rankshift.train.setup import TrainingSetup
from rankshift.train.sharded_sum import ShardedSum
from rankshift.train.split import split_logprobs
from rankshift.train.totals import Totals

# What a rank computes in an empty seat, since the others need its shard at every layer.
_FILLER = Pass([Piece.filler()])


class Trainer:
    def __init__(
        self,
        model: Model,
        config: Config,
        code: Code,
        setup: TrainingSetup,
        reference: Weights | None,
        shards: ShardGroup,
    ) -> None:
        """`reference` are the weights of the KL term, if the loss has one."""
        if setup.most_split_ranks > 1 and model.why_padded:
            raise InputError(
                f"train.max_rank_tokens: this model's samples cannot be split over ranks, since "
                f"{model.why_padded}. Raise that key, or lower rollout.max_new_tokens."
            )
        self._model = model
        self._config = config
        self._setup = setup
        self._reference = reference
        self._shards = shards
        self._objective = Objective(Algorithm.of(config, code), code)
        self._totals = Totals()
        self._holder: Holder | None = None
        self._weights: Weights | None = None
        self._of_reference: Holder | None = None
        """Holds the reference beside whole weights. Shards or an adapter are swapped for it."""
        if reference and not (model.adapter or config.train.gathers(shards.size)):
            self._of_reference = WholeWeights(model.replica(reference))
        samples = config.rollout.prompts_per_step * config.rollout.samples_per_prompt
        max_terms = samples * setup.most_split_ranks if config.reproducible else None
        self._sum: GradientSum
        if shards.size > 1:
            self._sum = ShardedSum(model, shards, max_terms, setup.host_sum_fraction)
        else:
            self._sum = GradientSum(model.layout, model.device, max_terms, setup.host_sum_fraction)

    @property
    def gradient_scale(self) -> float:
        """The factor by which `gradient` is too large."""
        return self._sum.scale

    @property
    def is_non_finite(self) -> bool:
        """Whether it has met a gradient that is not finite, and that `gradient` cannot show."""
        return self._sum.is_non_finite

    @property
    def has_yet_to_shard(self) -> bool:
        return self._holder is None and self._shards.size > 1

    @property
    def model_with_device_copy(self) -> Model | None:
        """The model with its own flat weights on the device, if an update can write there."""
        model = self._holder.model if self._holder else None
        return model if model and model.device_weights is not None else None

    def load(self, weights: Weights) -> None:
        """Wake if asleep, and train on these weights. Only the first call waits for the cell."""
        self._weights = weights
        if self._holder:
            self._holder.load(weights)
            return
        hold = pkgutil.resolve_name(self._config.train.traits.adapter)
        holder: Holder = hold(self._model, weights, self._shards, self._sum)
        self._holder = holder
        recompute_layers(holder.model, self._setup.activation_checkpointing)
        holder.load(weights)
        if holder.is_collective:
            # A backend learns from its first pass what to gather ahead, so that is a whole one.
            with self._model.device.same_bits(bool(self._config.reproducible)):
                self._backward(holder, _FILLER, {})

    def accumulate(self, passes: Sequence[Pass | None], first: Weights | None = None) -> None:
        """Add the gradients of these passes to the sum. A cell's ranks make equally many.

        None is an empty seat. `first` are the weights that the step began with, if the loss needs
        them.
        """
        holder = self._holder
        assert holder
        own = [each or _FILLER for each in passes if each or holder.is_collective]
        with self._model.device.same_bits(bool(self._config.reproducible)):
            fixed = {}
            if self._reference:
                fixed["reference"] = self._under(self._of_reference or holder, self._reference, own)
            if first:
                fixed["first"] = self._under(holder, first, own)
            for at, each in enumerate(own):
                self._backward(holder, each, {name: found[at] for name, found in fixed.items()})

    def measure(self, passes: Sequence[Pass | None]) -> list[float]:
        """Return the summed cross-entropy of each piece of these passes, and add no gradient."""
        holder = self._holder
        assert holder
        assert self._weights
        own = [each or _FILLER for each in passes if each or holder.is_collective]
        with self._model.device.same_bits(bool(self._config.reproducible)):
            found = self._under(holder, self._weights, own)
        losses = []
        for work, logprobs in zip(own, found, strict=True):
            if work is not _FILLER:
                sizes = [sum(s.trained_tokens for s in piece.sequences) for piece in work.pieces]
                losses += [-each.sum().item() for each in logprobs.cpu().double().split(sizes)]
        return losses

    def gradient(self, span: slice) -> torch.Tensor:
        """Return this rank's sum over a span of the weights, or its shards of that, joined."""
        return self._sum.take(span)

    def finish_step(self) -> Totals:
        """Drop the sum, and return what was counted beside it."""
        self._sum.clear()
        totals = self._totals
        self._totals = Totals()
        return totals

    def sleep(self) -> None:
        """Give up device memory. A sum in progress waits in host memory."""
        self._sum.offload()
        for holder in (self._holder, self._of_reference):
            if holder:
                holder.release()
        self._model.release()

    def _logprobs(self, work: Pass, options: LogprobOptions, model: Model) -> torch.Tensor:
        if work.ranks == 1:
            return completion_logprobs(model, work.pieces, options)
        return split_logprobs(model, work.pieces, options, self._shards.neighbours(work.ranks))

    @torch.no_grad()
    def _under(self, holder: Holder, weights: Weights, passes: list[Pass]) -> list[torch.Tensor]:
        """Compute each pass's log-probabilities under other weights."""
        assert self._holder
        assert self._weights
        holder.load(weights)
        options = LogprobOptions(self._config.rollout.temperature)
        found = []
        for work in passes:
            with holder.one_pass(partial(self._logprobs, work, options)) as logprobs:
                found.append(logprobs[:, 0])
            holder.model.routing.finish()
        self._holder.load(self._weights)
        return found

    def _backward(self, holder: Holder, work: Pass, fixed: dict[str, torch.Tensor]) -> None:
        self._sum.begin()
        options = LogprobOptions.of(self._config)
        with holder.one_pass(partial(self._logprobs, work, options)) as found:
            if work is _FILLER:
                loss = 0 * found.sum()
            else:
                loss, totals = self._objective(work.pieces, found, fixed)
            # The scale is a power of two, so it changes no digit.
            (loss * self._sum.scale).backward()
        self._sum.finish()
        loads = holder.model.routing.finish()
        if work is _FILLER:
            return
        # Each rank of a split pass has computed the whole loss, and the experts of its own tokens.
        if self._shards.index % work.ranks:
            totals = Totals()
        totals.loads = loads
        self._totals = Totals.merge([self._totals, totals])
