"""The presets, and what follows from one without a tensor: advantages, masks and the divisor."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from rankshift.algorithm.advantages import Advantage, has_variance
from rankshift.config import Config
from rankshift.samples.group import Group
from rankshift.samples.sample import Sample
from rankshift.storage.code import Code


@dataclass(frozen=True)
class Algorithm:
    loss: str = "clipped"
    """A function of losses.py, or the path of the user's."""
    ratio: str = "token"
    """A key of `losses.RATIOS`."""
    advantage: str = "normalized"
    average: str = "tokens"
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None
    entropy_coef: float = 0.0
    teacher_coef: float = 0.0
    kl_coef: float = 0.0
    kl_times_ratio: bool = True
    importance_cap: float | None = None
    mask_truncated: bool = False
    max_new_tokens: int = 0
    flat_reward: str | None = None
    code: Code = field(default_factory=dict)
    """The user's frozen modules, for a loss or an advantage of their own."""

    @staticmethod
    def of(config: Config, code: Code | None = None) -> "Algorithm":
        train = config.train
        preset = PRESETS.get(train.loss) or Algorithm(loss=train.loss)
        keys = vars(preset).keys() & type(train).model_fields.keys() - {"loss"}
        chosen: dict[str, Any] = {k: getattr(train, k) for k in keys if getattr(train, k) != "auto"}
        chosen |= config.rollout.model_dump(include={"max_new_tokens", "flat_reward"})
        chosen["teacher_coef"] *= bool(train.teacher)
        return replace(preset, **chosen, code=code or {})

    @property
    def is_users(self) -> bool:
        return ":" in self.loss

    @cached_property
    def _advantage(self) -> Advantage:
        return Advantage(self.advantage, self.code)

    def to_train(self, group: Group) -> list[tuple[Sample, float]]:
        """The samples that can give a gradient, each with its advantage."""
        found = self._advantage.of(
            [sample.reward for sample in group.samples], group.step_reward_std
        )
        needs_all = self.kl_coef or self.entropy_coef or self.teacher_coef or self.is_users
        return [
            (sample, advantage)
            for sample, advantage in zip(group.samples, found, strict=True)
            if (advantage or needs_all) and self._counts(sample) and sample.trained_tokens
        ]

    def is_flat(self, group: Group) -> bool:
        judge = self.flat_reward
        return not has_variance([s.scores.get(judge) if judge else s.reward for s in group.samples])

    def divisor(self, group: Group) -> int:
        """The group's part of what its update's summed loss is divided by."""
        if self.average == "tokens":
            return sum(sample.trained_tokens for sample in group.samples if self._counts(sample))
        return len(group.samples) * (self.max_new_tokens if self.average == "max_tokens" else 1)

    def _counts(self, sample: Sample) -> bool:
        return sample.ended or not self.mask_truncated


PRESETS = {
    "dapo": Algorithm(),
    "grpo": Algorithm(average="sample_means"),
    "dr_grpo": Algorithm(advantage="centered", average="max_tokens"),
    "gspo": Algorithm(ratio="mean", average="sample_means", clip_low=3e-4, clip_high=4e-4),
    "cispo": Algorithm(loss="cispo", clip_low=1.0, clip_high=4.0),
    "rloo": Algorithm(ratio="product", advantage="leave_one_out", average="samples"),
}
