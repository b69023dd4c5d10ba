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
from rankshift.train.trainer import Totals
from rankshift.usercode.functions import Function, blamed_on, find

_KEYWORDS = (
    *("logprobs", "old_logprobs", "ref_logprobs", "ratio", "advantage"),
    *("clip_low", "clip_high", "kl_coef", "dual_clip"),
)


class Objective:
    """The loss sees one sequence at a time, and so cannot depend on what shares its micro-batch."""

    def __init__(self, algorithm: Algorithm, code: Code) -> None:
        self.algorithm, name = algorithm, algorithm.loss
        is_users = algorithm.is_users
        self._loss = find(name, code, "train.loss") if is_users else Function(getattr(losses, name))

    def __call__(
        self, pieces: Sequence[Piece], found: Tensor, fixed: Mapping[str, Tensor]
    ) -> tuple[Tensor, Totals]:
        """`found` is by the policy, and `fixed` by the `reference` or a step's `first` weights."""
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
        each = [
            self._of_sequence(example, **{name: parts[at] for name, parts in split.items()})
            for at, example in enumerate(examples)
        ]
        sums = {name: torch.stack([terms[name] for terms in each]).sum() for name in each[0]}
        gaps = (logprobs.detach() - sampled).abs()
        sums["gap"] = gaps.sum()
        # In one piece, since each read waits for the device.
        *values, largest = torch.stack([t.double() for t in (*sums.values(), gaps.max())]).tolist()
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
        """Its loss, and sums over its tokens for the metrics."""
        rule, tokens = self.algorithm, len(logprobs)
        advantage: Any = example.advantage
        if distillation_advantage is not None:
            advantage = advantage + distillation_advantage
        old = (logprobs.detach() if first is None else first) if rule.importance_cap else sampled
        ratio = losses.RATIOS[rule.ratio](logprobs - old)
        values = logprobs, old, reference, ratio, advantage, rule.clip_low, rule.clip_high
        loss = self._call(
            dict(zip(_KEYWORDS, (*values, rule.kl_coef, rule.dual_clip), strict=True))
        )
        if rule.importance_cap:
            # A loss of the whole sample is weighted as a whole.
            weights = losses.RATIOS["token" if loss.dim() else "product"](old - sampled)
            loss = loss * weights.clamp(max=rule.importance_cap)
        loss, ratios = loss.sum(), ratio.detach().expand(tokens)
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

    def _call(self, keywords: dict[str, Any]) -> Tensor:
        name, shape = self.algorithm.loss, keywords["logprobs"].shape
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
        if unknown := [name for name in self._loss.required if name not in _KEYWORDS]:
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
        self([piece], found, {"reference": found[:, 0].detach() - 0.1} if rule.kl_coef else {})
