"""One micro-batch's loss, whichever backend has computed its log-probabilities."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rankshift.algorithm import losses
from rankshift.algorithm.presets import Algorithm
from rankshift.device import upload
from rankshift.errors import InputError, JobError
from rankshift.samples.sequence import LOGPROBS, TEACHER_LOGPROBS, TokenSequence
from rankshift.storage.code import Code
from rankshift.train.batching import Example, Piece
from rankshift.train.totals import Totals
from rankshift.usercode.functions import Function, blamed_on, find

_KEYWORDS = (
    "logprobs",
    "old_logprobs",
    "ref_logprobs",
    "ratio",
    "advantage",
    "clip_low",
    "clip_high",
    "kl_coef",
    "dual_clip",
)


class Objective:
    """Computes the loss a sequence at a time, so that it cannot depend on the micro-batch."""

    def __init__(self, algorithm: Algorithm, code: Code) -> None:
        self.algorithm = algorithm
        if algorithm.is_users:
            self._loss = find(algorithm.loss, code, "train.loss")
        else:
            self._loss = Function(getattr(losses, algorithm.loss))

    def __call__(
        self, pieces: Sequence[Piece], found: Tensor, fixed: Mapping[str, Tensor]
    ) -> tuple[Tensor, Totals]:
        """Return a micro-batch's summed loss, and its totals for the metrics.

        `found` has the policy's log-probabilities. `fixed` has those under the `reference`, or
        under a step's `first` weights.
        """
        examples = [example for piece in pieces for example in piece.examples]

        def stored(column: str) -> Tensor:
            values = [example.sequence.of_trained(column) for example in examples]
            return upload(np.concatenate(values), found.dtype, found.device)

        logprobs = found[:, 0]
        sampled = stored(LOGPROBS)
        columns = {"logprobs": logprobs, "sampled": sampled, **fixed}
        if self.algorithm.entropy_coef:
            columns["entropy"] = found[:, 1]
        if self.algorithm.teacher_coef:
            gap = stored(TEACHER_LOGPROBS) - sampled
            columns["distillation_advantage"] = self.algorithm.teacher_coef * gap
        sizes = [example.sequence.trained_tokens for example in examples]
        split = {name: values.split(sizes) for name, values in columns.items()}
        by_sequence = []
        for at, example in enumerate(examples):
            own = {name: parts[at] for name, parts in split.items()}
            by_sequence.append(self._of_sequence(example, **own))
        sums = {}
        for name in by_sequence[0]:
            sums[name] = torch.stack([terms[name] for terms in by_sequence]).sum()
        gaps = (logprobs.detach() - sampled).abs()
        sums["gap"] = gaps.sum()
        # They are read in one piece, since each read waits for the device.
        scalars = [*sums.values(), gaps.max()]
        *values, largest = torch.stack([scalar.double() for scalar in scalars]).tolist()
        counted = {name: [value] for name, value in zip(sums, values, strict=True)}
        return sums["loss"], Totals(counted, largest, len(gaps))

    def _of_sequence(
        self,
        example: Example,
        logprobs: Tensor,
        sampled: Tensor,
        reference: Tensor | None = None,
        first: Tensor | None = None,
        entropy: Tensor | None = None,
        distillation_advantage: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Return one sequence's loss, and sums over its tokens for the metrics."""
        rule = self.algorithm
        tokens = len(logprobs)
        advantage: Any = example.advantage
        if distillation_advantage is not None:
            advantage = advantage + distillation_advantage
        if not rule.importance_cap:
            old = sampled
        elif first is None:
            old = logprobs.detach()
        else:
            old = first
        ratio = losses.RATIOS[rule.ratio](logprobs - old)
        loss = self._call(
            logprobs=logprobs,
            old_logprobs=old,
            ref_logprobs=reference,
            ratio=ratio,
            advantage=advantage,
            clip_low=rule.clip_low,
            clip_high=rule.clip_high,
            kl_coef=rule.kl_coef,
            dual_clip=rule.dual_clip,
        )
        if rule.importance_cap:
            # A loss of the whole sample is weighted as a whole.
            weights = losses.RATIOS["token" if loss.dim() else "product"](old - sampled)
            loss = loss * weights.clamp(max=rule.importance_cap)
        loss = loss.sum()
        ratios = ratio.detach().expand(tokens)
        terms = {
            "clip_ratio/low_mean": ((ratios < 1 - rule.clip_low) * (advantage < 0)).sum(),
            "clip_ratio/high_mean": ((ratios > 1 + rule.clip_high) * (advantage > 0)).sum(),
        }
        if reference is not None:
            kl = losses.kl(logprobs, reference)
            if rule.kl_times_ratio:
                # The KL is each token's own, and so is its weight, whichever ratio the loss has.
                kl = kl * (logprobs - old).exp()
            terms["kl"] = kl.sum()
            # A loss that takes the reference has a KL term of its own.
            if "ref_logprobs" not in self._loss.named:
                loss = loss + rule.kl_coef * terms["kl"]
        if entropy is not None:
            terms["policy_entropy"] = entropy.sum()
            loss = loss - rule.entropy_coef * terms["policy_entropy"]
        if rule.average == "sample_means":
            loss = loss / example.sample_tokens
        return terms | {"loss": loss}

    def _call(self, **keywords: Any) -> Tensor:
        """Call the loss with those of `_KEYWORDS` that it takes, and check its result."""
        name = self.algorithm.loss
        shape = keywords["logprobs"].shape
        with blamed_on(f"the loss {name}"):
            loss = self._loss.call(**self._loss.accepted(keywords))
        if not isinstance(loss, Tensor) or loss.shape not in (shape, ()) or not loss.requires_grad:
            raise JobError(
                f"the loss {name} must return a tensor that depends on logprobs, with a value for "
                f"each token or their sum. It returned {' '.join(repr(loss).split()):.80}."
            )
        return loss

    def try_out(self) -> None:
        """Refuse a user's loss that fails on a made-up sample. A helper process calls this."""
        rule = self.algorithm
        unknown = [name for name in self._loss.required if name not in _KEYWORDS]
        if unknown:
            raise InputError(
                f"train.loss: {rule.loss} needs {unknown[0]}, and can be given "
                f"{', '.join(_KEYWORDS)}. It sees one sample at a time, so that its result cannot "
                "depend on the micro-batch split."
            )
        if "ref_logprobs" in self._loss.required and not rule.kl_coef:
            raise InputError(f"train.loss: {rule.loss} needs ref_logprobs. Set train.kl_coef.")
        found = torch.tensor([[-1.0, 1.0], [-2.0, 1.0], [-0.5, 1.0]], requires_grad=True)
        sequence = TokenSequence.sampled([0, 0, 0], [-1.1, -1.9, -0.5])
        sequence.tokens[TEACHER_LOGPROBS] = np.full(3, -1.0)
        piece = Piece(np.zeros(1), [Example(sequence, advantage=1.0, sample_tokens=3)])
        fixed = {"reference": found[:, 0].detach() - 0.1} if rule.kl_coef else {}
        self([piece], found, fixed)
