"""The settings of a run. docs/configuration.md describes each key."""

import operator
import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

from rankshift import sites
from rankshift.errors import InputError

# Fused AdamW keeps its bits only when tensors are cut at multiples of this many elements.
SUBGROUP_ALIGNMENT = 1024


def _as_text(value: Any) -> Any:
    """YAML reads `output: 2027` as a number, and Python callers pass paths."""
    return str(value) if type(value) is int or isinstance(value, os.PathLike) else value


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError(f"{text!r} goes into a job script, and must be one line of text")
    return text


Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]
Line = Annotated[Text, AfterValidator(_one_line)]
AbsolutePath = Annotated[Text, AfterValidator(_absolute)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class ModelConfig(Section):
    name: Text
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"

    @field_validator("name")
    @classmethod
    def _resolve_folder(cls, name: str) -> str:
        is_folder = name.startswith((".", "~", "/")) or os.path.isdir(name)
        return _absolute(name) if is_folder else name


class DataConfig(Section):
    path: AbsolutePath
    prompt_column: Text = "prompt"
    chat: bool = False
    shuffle: bool = True


class ScoringConfig(Section):
    timeout_seconds: Positive = 300.0
    processes: Count | Auto = "auto"


class RolloutConfig(Section):
    engine: Literal["torch", "vllm"] = "torch"
    engine_args: dict[str, JsonValue] = Field(default_factory=dict)
    prompts_per_step: Count = 32
    samples_per_prompt: Annotated[int, Field(ge=2)] = 8
    max_new_tokens: Count = 256
    temperature: Positive = 1.0
    ignore_eos: bool = False
    lag: Annotated[int, Field(ge=0)] = 1
    max_sequences: Count = 256
    prompts_per_unit: Count | Auto = "auto"

    @property
    def max_groups(self) -> int:
        """How many groups one rank decodes at once."""
        return max(1, self.max_sequences // self.samples_per_prompt)

    @property
    def gpu_share(self) -> float:
        """The share of a GPU that vLLM takes. The rest is for the update and for NCCL."""
        share = self.engine_args.get("gpu_memory_utilization")
        return share if isinstance(share, float) else 0.8

    @property
    def fixed_unit(self) -> int:
        """Groups in a reproducible run's rollout unit. It must not depend on the worker count."""
        if self.prompts_per_unit != "auto":
            return self.prompts_per_unit
        # Near the square root, a step has as many units to share out as a unit has to batch.
        return min(self.max_groups, 1 << (self.prompts_per_step.bit_length() - 1) // 2)


class TrainConfig(Section):
    backend: Literal["torch", "deepspeed"] = "torch"
    loss: Literal["dapo"] = "dapo"
    learning_rate: NotNegative = 1e-6
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    decay: Literal["none", "linear", "cosine"] = "none"
    decay_until: Count | Auto = "auto"
    weight_decay: NotNegative = 0.0
    max_grad_norm: NotNegative | None = 1.0
    micro_batch_tokens: Count = 4096
    activation_checkpointing: bool = False


class OffloadConfig(Section):
    gpu_fraction: Annotated[float, Field(ge=0, le=1)] | Auto = "auto"
    subgroup_size: Annotated[int, Field(ge=1, le=2**26, multiple_of=SUBGROUP_ALIGNMENT)] | Auto = (
        "auto"
    )
    residents: Annotated[int, Field(ge=0)] | Auto = "auto"


class RanksConfig(Section):
    workers: Count | Auto = "auto"
    threads: Count | Auto = "auto"
    policy: Literal["elastic", "static", "colocated", "scripted"] = "elastic"
    trainers: int | None = None
    script: list[int] | None = None
    stall_seconds: Positive = 1800.0

    def check_split(self, workers: int) -> None:
        """Refuse a policy that cannot run on this many workers."""
        if self.policy == "static":
            if workers == 1:
                raise InputError(
                    "ranks.policy=static needs at least 2 workers, and this job has 1. "
                    "Raise ranks.workers, or use ranks.policy=elastic."
                )
            if self.trainers is None or not 1 <= self.trainers < workers:
                raise InputError(
                    f"ranks.trainers is {'not set' if self.trainers is None else self.trainers}. "
                    f"A static split of {workers} workers needs 1 to {workers - 1} trainers."
                )
        if self.policy == "scripted" and not (
            self.script and all(1 <= trainers <= workers for trainers in self.script)
        ):
            raise InputError(
                f"ranks.script is {'not set' if self.script is None else self.script}. "
                f"It lists each step's trainers, from 1 to the {workers} workers."
            )


class CheckpointConfig(Section):
    every: Count = 50
    keep: Count = 2


class SlurmConfig(Section):
    site: Line | None = None
    nodes: Count = 1
    gpus_per_node: Annotated[int, Field(ge=0)] = 4
    time: Text = "02:00:00"
    cpus_per_task: Count | Auto = "auto"
    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    mem: Line | None = None
    gpu_memory_gib: Positive | None = None
    gpu_request: Literal["gpus-per-node", "gres", "none"] = "gpus-per-node"
    mpi: Line = "auto"
    warning_seconds: Annotated[int, Field(ge=1, le=65535)] = 300
    retries: Annotated[int, Field(ge=0)] = 3
    modules: list[Line] = Field(default_factory=list)
    env: dict[str, Annotated[str, BeforeValidator(_as_text)]] = Field(default_factory=dict)
    sbatch_options: list[Line] = Field(default_factory=list)
    srun_options: list[Line] = Field(default_factory=list)
    wrapper: list[Line] = Field(default_factory=list)
    python: Line | None = None

    @model_validator(mode="before")
    @classmethod
    def _fill_from_the_site(cls, values: Any) -> Any:
        site = values.get("site") if isinstance(values, dict) else None
        # A stored config has every key, so it does not need the profile's file.
        if not isinstance(site, str) or values.keys() >= cls.model_fields.keys():
            return values
        profile = sites.read(site, cls.model_fields)
        envs = profile.get("env", {}), values.get("env", {})
        merged = {"env": envs[0] | envs[1]} if all(isinstance(env, dict) for env in envs) else {}
        return profile | values | merged

    @field_validator("env")
    @classmethod
    def _shell_names(cls, env: dict[str, str]) -> dict[str, str]:
        for name in env:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise ValueError(f"{name!r} is not a variable's name")
        return env

    @field_validator("sbatch_options")
    @classmethod
    def _long_options(cls, options: list[str]) -> list[str]:
        for option in options:
            if not re.fullmatch(r"--[a-z][a-z-]*(=.+)?", option):
                raise ValueError(f"write {option} in its long form, as --name or --name=value")
        return options

    @property
    def time_seconds(self) -> int:
        """0 means no limit."""
        days, _, clock = self.time.rpartition("-")
        parts = list(map(int, clock.split(":")))
        units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        return 86400 * int(days or 0) + sum(map(operator.mul, parts, units))

    @property
    def mem_bytes(self) -> int | None:
        """`mem` as Slurm reads it. 0 there means all of a node's."""
        found = re.fullmatch(r"(\d+)([KMGT]?)B?", (self.mem or "").upper())
        return (
            int(found[1]) * 1024 ** (1 + "KMGT".index(found[2] or "M")) or None if found else None
        )

    @field_validator("time")
    @classmethod
    def _slurm_time(cls, time: str) -> str:
        if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
            raise ValueError(f"{time} is not a Slurm time. Write it as 02:00:00 or 1-12:00:00")
        return time


class Config(Section):
    """A whole run. Paths are made absolute when it is built, from the working directory."""

    output: AbsolutePath
    steps: Count
    seed: Annotated[int, Field(ge=0)] = 0
    reproducible: bool = False
    model: ModelConfig
    data: DataConfig
    rewards: Annotated[list[Text], Field(min_length=1)]
    scoring: ScoringConfig = ScoringConfig()
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    offload: OffloadConfig = OffloadConfig()
    ranks: RanksConfig = RanksConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    slurm: SlurmConfig = SlurmConfig()

    @property
    def decay_until(self) -> int | None:
        """The step at which the rate reaches 0, if it decays."""
        until = self.steps if self.train.decay_until == "auto" else self.train.decay_until
        return None if self.train.decay == "none" else until

    def get(self, dotted_key: str) -> Any:
        return operator.attrgetter(dotted_key)(self)

    @model_validator(mode="before")
    @classmethod
    def _allow_shorthand(cls, values: Any) -> Any:
        """An empty section means its defaults, and one reward needs no list."""
        if not isinstance(values, dict):
            return values
        empty: dict[str, Any] = {name: {} for name in sections() if values.get(name) is None}
        lone = {"rewards": [values["rewards"]]} if isinstance(values.get("rewards"), str) else {}
        return values | empty | lone

    @field_validator("rewards")
    @classmethod
    def _resolve_reward_files(cls, rewards: list[str]) -> list[str]:
        def resolve(reward: str) -> str:
            source, _, function = reward.rpartition(":")
            return f"{_absolute(source)}:{function}" if source.endswith(".py") else reward

        return [resolve(reward) for reward in rewards]

    @model_validator(mode="after")
    def _unit_fits_batch(self) -> Self:
        if self.rollout.fixed_unit > self.rollout.max_groups:
            raise ValueError(
                "rollout.prompts_per_unit holds more samples than rollout.max_sequences allows"
            )
        return self

    @model_validator(mode="after")
    def _engines_can_serve(self) -> Self:
        for key in ("rollout.engine", "train.backend"):
            if self.reproducible and self.get(key) != "torch":
                raise ValueError(
                    f"{self.get(key)} cannot promise the same bits. Set reproducible=false, "
                    f"or {key}=torch"
                )
        return self


def sections(schema: type[Section] = Config) -> dict[str, type[Section]]:
    """A schema's sections, by key."""
    return {
        name: field.annotation
        for name, field in schema.model_fields.items()
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
    }


def dotted_keys(schema: type[Section] = Config) -> list[str]:
    """Every setting, as an override names it."""
    nested = sections(schema)
    return [name for name in schema.model_fields if name not in nested] + [
        f"{name}.{key}" for name, section in nested.items() for key in section.model_fields
    ]
