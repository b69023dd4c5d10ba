"""The sections that say how samples are drawn and what is learned from them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from rankshift.config import base
from rankshift.config.base import Auto, Count, Function, NotNegative, Positive, Section, Text
from rankshift.config.engines import SAMPLERS, TRAINERS, Engine
from rankshift.config.inputs import ModelName
from rankshift.config.rules import (
    LEARNING,
    PRIVATE,
    SAMPLER,
    SAMPLES,
    TRAINING_JOB,
    TRAINING_SAMPLES,
    FormerDefault,
    Need,
    OnResume,
    Rule,
    Scope,
)

PRESETS = ("dapo", "grpo", "dr_grpo", "gspo", "cispo", "rloo", "sft")
_ADVANTAGES = ("auto", "normalized", "centered", "leave_one_out", "batch_normalized")
_Beta = Annotated[float, Field(ge=0, lt=1)]
# Rank 0 holds a summary of each sample of `lag + 1` steps.
_MOST_SAMPLES_IN_FLIGHT = 2**24

_OF_THE_SAMPLES = Rule(Scope.SAMPLING, OnResume.FIXED, describes_samples=True)
_OF_THE_UNIT = Rule(Scope.SAMPLING, OnResume.BY_EFFECT)
_VLLM = Need("rollout.engine=vllm", ("rollout.engine",), lambda c: c.rollout.traits.extra)
_A_REWARD = Need(
    "a reward, since under a teacher alone every group is flat",
    ("rewards", "train.teacher"),
    lambda c: c.named_rewards or c.scores_itself,
)
_REDRAWS = Need(
    "rollout.drop_flat_groups", ("rollout.drop_flat_groups",), lambda c: c.rollout.drop_flat_groups
)
_FIRST_DONE = Need(
    "rollout.order=first_done", ("rollout.order",), lambda c: c.rollout.is_first_done
)
_SAME_SAMPLES = Need("reproducible=true", ("reproducible",), lambda c: c.repeats_rollout)
_NO_TOOLS = Need(
    "no tools.functions or tools.environment",
    ("tools.functions", "tools.environment"),
    lambda c: not c.tools.has_turns,
)
_A_CLIP = Need("a train.loss other than cispo", ("train.loss",), lambda c: c.train.loss != "cispo")
_A_TEACHER = Need("train.teacher", ("train.teacher",), lambda c: c.train.teacher)
_KL = Need("train.kl_coef", ("train.kl_coef",), lambda c: c.train.kl_coef)
_NO_WARMUP_STEPS = Need(
    "train.warmup_steps=0", ("train.warmup_steps",), lambda c: not c.train.warmup_steps
)
_DECAY = Need("train.decay", ("train.decay",), lambda c: c.train.decay != "none")
_LORA = Need("lora.rank", ("lora.rank",), lambda c: c.lora.rank)


class RolloutConfig(Section):
    engine: Annotated[Literal["torch", "vllm"], SAMPLES] = "torch"
    """`torch` or [`vllm`](large-models.md)."""
    engine_args: Annotated[dict[str, JsonValue], SAMPLER, _VLLM, PRIVATE] = Field(
        default_factory=dict
    )
    """vLLM's engine arguments, by name. An override can set one, as in
    `rollout.engine_args.max_model_len=4096`."""
    tensor_parallel: Annotated[Count, SAMPLER] = 1
    """For `vllm`: the neighbouring ranks that [hold one engine between
    them](large-models.md#cells)."""
    episode: Annotated[base.Function | None, SAMPLES, _NO_TOOLS] = None
    """[An episode of your own](extending.md#an-episode), as `file.py:function`."""
    prompts_per_step: Annotated[Count, _OF_THE_SAMPLES] = 32
    """Groups in a step. In supervised training, rows."""
    samples_per_prompt: Annotated[
        int, Field(ge=2), Rule(Scope.TRAINING_SAMPLES, OnResume.FIXED, describes_samples=True)
    ] = 8
    """Samples in a group, at least 2."""
    max_new_tokens: Annotated[Count, _OF_THE_SAMPLES] = 256
    """A completion's limit. It also ends where the model's context does."""
    temperature: Annotated[Positive, _OF_THE_SAMPLES] = 1.0
    """Used in sampling and in the loss."""
    top_p: Annotated[base.TopP | None, SAMPLES] = None
    """Sample from the likeliest tokens that together have this probability."""
    top_k: Annotated[base.TopK | None, SAMPLES] = None
    """Sample from this many of the likeliest tokens. 0 is all."""
    keep_special_tokens: Annotated[bool, SAMPLES, FormerDefault(False)] = True
    """Sampled special tokens, such as `<think>` in some models, stay in the text that rewards get,
    but for the one that ends it."""
    drop_flat_groups: Annotated[bool, TRAINING_SAMPLES, _A_REWARD] = False
    """[Dynamic sampling](algorithms.md#dynamic-sampling): a group of equal rewards gives its place
    to another prompt."""
    max_redraws: Annotated[Count, TRAINING_SAMPLES, _REDRAWS] = 8
    """How often one place is given away. The last group stays, even if it is flat."""
    flat_reward: Annotated[Text | None, TRAINING_SAMPLES, _REDRAWS] = None
    """The name of the reward that decides whether a group is flat. By default it is the sum."""
    ignore_eos: Annotated[bool, SAMPLES] = False
    """Always generate up to the limit."""
    lag: Annotated[int, Field(ge=0), TRAINING_SAMPLES] = 1
    """How many steps generating may run ahead of training. In `fixed` order step `t` is sampled by
    version `max(0, t - lag)`. 0 is on-policy."""
    order: Annotated[Literal["fixed", "first_done"], TRAINING_SAMPLES] = "fixed"
    """A step trains on a `fixed` list of prompts, or on the groups that are `first_done`. See
    [Orders](scheduling.md#orders)."""
    max_age: Annotated[
        int, Field(ge=0), Rule(Scope.TRAINING_SAMPLES, OnResume.FREE), _FIRST_DONE
    ] = 16
    """How many versions old a trained token may be. At least `lag`."""
    replay_from: Annotated[base.AbsolutePath | None, LEARNING] = None
    """A run folder, whose stored samples are trained on in place of new ones."""
    max_sequences: Annotated[Count, _OF_THE_UNIT] = 256
    """Samples that one rank decodes at once. Lower it to save memory."""
    prompts_per_unit: Annotated[Count | Auto, _OF_THE_UNIT, _SAME_SAMPLES] = "auto"
    """Groups that are always decoded together. `auto` is the largest power
    of two up to the square root of `prompts_per_step`."""

    @model_validator(mode="after")
    def _fits_in_memory(self) -> Self:
        in_flight = self.prompts_per_step * self.samples_per_prompt * (self.lag + 1)
        if in_flight > _MOST_SAMPLES_IN_FLIGHT:
            raise ValueError(
                f"prompts_per_step x samples_per_prompt x (lag + 1) is over the limit of "
                f"{_MOST_SAMPLES_IN_FLIGHT:,} samples"
            )
        if self.tensor_parallel > 1 and not self.traits.splits_layers:
            raise ValueError("tensor_parallel needs rollout.engine=vllm")
        if self.is_first_done and self.max_age < self.lag:
            raise ValueError(f"max_age is {self.max_age}, and must be at least lag, {self.lag}")
        return self

    @property
    def is_first_done(self) -> bool:
        return self.order == "first_done"

    @property
    def version_lag(self) -> int:
        """How far behind the newest version a rank may have to sample."""
        return 0 if self.is_first_done or self.replay_from else self.lag

    @property
    def traits(self) -> Engine:
        return SAMPLERS[self.engine]

    @property
    def max_groups(self) -> int:
        """How many groups one rank decodes at once."""
        return max(1, self.max_sequences // self.samples_per_prompt)

    @property
    def groups_at_once(self) -> int:
        """The most groups that can be sampled from one version."""
        return self.prompts_per_step * (1 + self.lag - self.version_lag)

    @property
    def max_model_len(self) -> int | None:
        """The context that vLLM has been told to keep to."""
        longest = self.engine_args.get("max_model_len") if self.traits.reserves_memory else None
        return longest if isinstance(longest, int) and longest > 0 else None

    @property
    def fixed_unit(self) -> int:
        """The groups in a reproducible run's rollout unit, whatever the worker count."""
        if self.prompts_per_unit != "auto":
            return self.prompts_per_unit
        # Near the square root, a step has as many units to share out as a unit has to batch.
        log2_of_prompts = self.prompts_per_step.bit_length() - 1
        return min(self.max_groups, 1 << (log2_of_prompts // 2))


class TrainConfig(Section):
    backend: Annotated[Literal["torch", "deepspeed"], TRAINING_JOB] = "torch"
    """What holds the weights: `torch`, which shards them with FSDP2, or `deepspeed`, with
    ZeRO-3."""
    shards: Annotated[Count | Auto, TRAINING_JOB] = "auto"
    """The neighbouring ranks that [hold one model between them](large-models.md#cells) when they
    train. `auto` is the fewest that the memory plan allows."""
    loss: Annotated[Function, base.built_in_or_own("function", *PRESETS), LEARNING] = "dapo"
    """`dapo`, `grpo`, `dr_grpo`, `gspo`, `cispo`, `rloo`, or a function of your own. See
    [Algorithms](algorithms.md). `sft` is [supervised training](supervised.md)."""
    clip_low: Annotated[Annotated[float, Field(ge=0, le=1)] | Auto, LEARNING] = "auto"
    """The ratio is clipped at 1 minus this. `auto` is the preset's, here and in the next three."""
    clip_high: Annotated[NotNegative | Auto, LEARNING] = "auto"
    """The ratio is clipped at 1 plus this."""
    advantage: Annotated[Function, base.built_in_or_own("function", *_ADVANTAGES), LEARNING] = (
        "auto"
    )
    """`normalized`, `centered`, `leave_one_out`, `batch_normalized`, or a [function of your
    own](extending.md#an-advantage)."""
    average: Annotated[
        Literal["auto", "tokens", "sample_means", "samples", "max_tokens"], LEARNING
    ] = "auto"
    """How an update's loss is averaged: `tokens`, `sample_means`, `samples` or `max_tokens`."""
    dual_clip: Annotated[Annotated[float, Field(gt=1)] | None, LEARNING, _A_CLIP] = None
    """Caps the ratio of a token whose advantage is negative."""
    updates_per_step: Annotated[Count, LEARNING] = 1
    """A step's groups are cut, in order, into this many equal parts. Each makes an update."""
    epochs: Annotated[Count, LEARNING] = 1
    """Passes over those parts."""
    entropy_coef: Annotated[NotNegative, LEARNING] = 0.0
    """Times each trained token's entropy, taken off the loss."""
    teacher: Annotated[ModelName | None, TRAINING_SAMPLES] = None
    """A model to [distil](algorithms.md#on-policy-distillation), as a hub id or a folder."""
    teacher_coef: Annotated[NotNegative, LEARNING, _A_TEACHER] = 1.0
    """Times the teacher's less the sampler's log-probability, added to each token's advantage."""
    kl_coef: Annotated[NotNegative, LEARNING] = 0.0
    """The weight of a KL term against the model that the run started from."""
    kl_times_ratio: Annotated[bool, LEARNING, _KL] = True
    """Multiply the KL term by the ratio, as TRL does. verl does not."""
    importance_cap: Annotated[Positive | None, LEARNING] = None
    """Correct for the sampler with importance weights that are truncated here."""
    mask_truncated: Annotated[bool, LEARNING] = False
    """Leave samples that were cut off out of the loss."""
    learning_rate: Annotated[NotNegative, LEARNING] = 1e-6
    """The peak rate."""
    betas: Annotated[list[_Beta], Field(min_length=2, max_length=2), LEARNING] = [0.9, 0.999]  # noqa: RUF012
    """AdamW's."""
    eps: Annotated[Positive, LEARNING] = 1e-8
    """AdamW's."""
    warmup_steps: Annotated[int, Field(ge=0), LEARNING] = 0
    """Steps over which the rate rises from 0."""
    warmup_ratio: Annotated[base.Share, LEARNING, _NO_WARMUP_STEPS] = 0.0
    """The warm-up as a share of the run."""
    min_rate_ratio: Annotated[base.Share, LEARNING, _DECAY] = 0.0
    """The least rate, as a share of the peak."""
    decay: Annotated[Literal["none", "linear", "cosine"], LEARNING] = "none"
    """`linear` or `cosine`: after the warm-up, the rate falls to its least."""
    decay_until: Annotated[Count | Auto, Rule(Scope.TRAINING, OnResume.BY_EFFECT), _DECAY] = "auto"
    """The step at which it gets there. `auto` is `steps`."""
    weight_decay: Annotated[NotNegative, LEARNING] = 0.0
    """Applied to every parameter."""
    max_grad_norm: Annotated[NotNegative | None, LEARNING] = 1.0
    """`null` or 0 turns clipping off."""
    micro_batch_tokens: Annotated[Count, Rule(Scope.JOB, OnResume.ROUNDING)] = 4096
    """Tokens in one forward and backward pass. Lower it to save memory. A longer sample has a
    pass to itself."""
    replay_routing: Annotated[bool, TRAINING_SAMPLES] = False
    """For a [model with experts](models.md#mixture-of-experts): train each token on those that
    sampled it."""
    activation_checkpointing: Annotated[
        bool | Literal["host", "auto"], TRAINING_JOB, FormerDefault(False)
    ] = "auto"
    """`true` computes each layer again in the backward pass, to save memory. `host` also keeps the
    layers' inputs in host memory. With `auto` the memory plan chooses. It changes no bit."""
    max_rank_tokens: Annotated[Count | Auto | None, Rule(Scope.TRAINING, OnResume.ROUNDING)] = (
        "auto"
    )
    """A longer sample is [split over 2, 4 or more ranks](large-models.md#long-samples). `auto`
    splits only if one GPU has no room for the longest sample, and `null` never does."""

    @property
    def traits(self) -> Engine:
        return TRAINERS[self.backend]

    def gathers(self, shards: int) -> bool:
        """Whether a library holds the weights, and gathers each layer. ZeRO-3 always does."""
        return shards > 1 or bool(self.traits.extra)

    @property
    def frozen_batch_tokens(self) -> int:
        """The tokens in one pass of a teacher or a reward model."""
        # A frozen model keeps no activations, and each pass copies all its weights.
        return 8 * self.micro_batch_tokens

    @field_validator("loss", mode="before")
    @classmethod
    def _not_bnpo(cls, loss: Any) -> Any:
        if loss == "bnpo":
            raise ValueError(
                "bnpo divides by each micro-batch's tokens, so its result would depend on how a "
                "step is split. dapo is the same loss, divided by the whole step's tokens"
            )
        return loss


class LoraConfig(Section):
    rank: Annotated[Count | None, LEARNING] = None
    """Setting it trains a [LoRA adapter](models.md#lora), and leaves the model itself alone."""
    alpha: Annotated[Positive | Auto, LEARNING, _LORA] = "auto"
    """The adapter is scaled by `alpha / rank`. `auto` is the rank."""
    targets: Annotated[
        list[Text], Field(min_length=1), BeforeValidator(base.in_a_list), LEARNING, _LORA
    ] = Field(default_factory=lambda: ["all-linear"])
    """The layers to adapt, as in `[q_proj, v_proj]`."""
    export: Annotated[Literal["merged", "adapter"], TRAINING_JOB, _LORA] = "merged"
    """What `model/` holds: the `merged` model, or the `adapter` alone."""
