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
        # A key of `train` overrides the preset's field of the same name, unless it is "auto".
        chosen: dict[str, Any] = {}
        for key in vars(preset):
            if key != "loss" and key in type(train).model_fields and getattr(train, key) != "auto":
                chosen[key] = getattr(train, key)
        chosen |= config.rollout.model_dump(include={"max_new_tokens", "flat_reward"})
        if not train.teacher:
            chosen["teacher_coef"] = 0.0
        return replace(preset, **chosen, code=code or {})

    @property
    def is_users(self) -> bool:
        return ":" in self.loss

    @cached_property
    def _advantage(self) -> Advantage:
        return Advantage(self.advantage, self.code)

    def users_advantages(self, group: Group) -> list[float] | None:
        """Ask the user's function, if the run has one."""
        if ":" not in self.advantage:
            return None
        return self._advantage.of([sample.reward for sample in group.samples])

    def to_train(self, group: Group) -> list[tuple[Sample, float]]:
        """The samples that can give a gradient, each with its advantage."""
        rewards = [sample.reward for sample in group.samples]
        advantages = group.advantages or self._advantage.of(rewards, group.step_reward_std)
        needs_all = self.kl_coef or self.entropy_coef or self.teacher_coef or self.is_users
        needs_all = needs_all or self.loss == "sft"
        return [
            (sample, advantage)
            for sample, advantage in zip(group.samples, advantages, strict=True)
            if (advantage or needs_all) and self._counts(sample) and sample.trained_tokens
        ]

    def is_flat(self, group: Group) -> bool:
        """Whether all of the group's samples have the same reward, or the same `flat_reward`."""
        if self.flat_reward and self.flat_reward in group.samples[0].scores:
            rewards = [sample.scores.get(self.flat_reward) for sample in group.samples]
        else:
            rewards = [sample.reward for sample in group.samples]
        return not has_variance(rewards)

    def divisor(self, group: Group) -> int:
        """The group's part of what its update's summed loss is divided by."""
        if self.average == "tokens":
            return sum(sample.trained_tokens for sample in group.samples if self._counts(sample))
        if self.average == "max_tokens":
            return len(group.samples) * self.max_new_tokens
        return len(group.samples)

    def _counts(self, sample: Sample) -> bool:
        return sample.ended or not self.mask_truncated


PRESETS = {
    "dapo": Algorithm(),
    "grpo": Algorithm(average="sample_means"),
    "dr_grpo": Algorithm(advantage="centered", average="max_tokens"),
    "gspo": Algorithm(ratio="mean", average="sample_means", clip_low=3e-4, clip_high=4e-4),
    "cispo": Algorithm(loss="cispo", clip_low=1.0, clip_high=4.0),
    "rloo": Algorithm(ratio="product", advantage="leave_one_out", average="samples"),
    "sft": Algorithm(loss="sft"),
}
