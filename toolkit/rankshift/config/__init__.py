"""The settings of a run. docs/configuration.md is generated from the fields and their texts."""

import math
import operator
from collections import Counter
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rankshift.config.agents import AgentConfig
from rankshift.config.base import AbsolutePath, Positive, Section
from rankshift.config.engines import Engine
from rankshift.config.inputs import (
    DataConfig,
    EvalConfig,
    ModelConfig,
    RewardConfig,
    Rewards,
    ScoringConfig,
    ToolsConfig,
    Weight,
    weight_at,
    weight_steps,
)
from rankshift.config.job import (
    CheckpointConfig,
    OffloadConfig,
    RanksConfig,
    SlurmConfig,
    TrackingConfig,
)
from rankshift.config.learning import LoraConfig, RolloutConfig, TrainConfig
from rankshift.config.rules import JOB, MODEL, SAMPLES, OnResume, Rule, Scope
from rankshift.config.sandbox import SandboxConfig
from rankshift.config.views import held_out_views, set_key, training_views
from rankshift.errors import InputError

TEACHER = "train.teacher"


class Config(Section):
    """A whole run. Paths are made absolute when it is built, from the working directory."""

    output: Annotated[AbsolutePath, JOB]
    """The [run folder](run-folder.md)."""
    steps: Annotated[int, Field(ge=1), Rule(Scope.TRAINING, OnResume.BY_EFFECT)] = 0
    """Batches of samples to train on. Either this or `epochs` is required."""
    epochs: Annotated[Positive | None, Rule(Scope.TRAINING_SAMPLES, OnResume.BY_EFFECT)] = None
    """The run's length in passes over the data, in place of `steps`."""
    seed: Annotated[int, Field(ge=0), SAMPLES] = 0
    """Fixes the order of the data and every sample's seed."""
    reproducible: Annotated[bool | Literal["replay"], MODEL] = False
    """`true`: the [same bits](architecture.md#same-bits) for any worker count, policy or restart.
    `replay`: the same bits when the run's [stored samples are trained
    again](scheduling.md#replay)."""
    model: ModelConfig
    data: DataConfig
    rewards: Annotated[Rewards, SAMPLES] = Field(default_factory=list)
    """A list of [reward functions](rewards.md) and models, whose weighted scores are summed. With
    none, and no teacher, environment or agent, verl's `data_source` column chooses the scorer."""
    scoring: ScoringConfig = ScoringConfig()
    tools: ToolsConfig = ToolsConfig()
    agent: AgentConfig = AgentConfig()
    sandbox: SandboxConfig = SandboxConfig()
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    lora: LoraConfig = LoraConfig()
    eval: EvalConfig = EvalConfig()
    tracking: TrackingConfig = TrackingConfig()
    offload: OffloadConfig = OffloadConfig()
    ranks: RanksConfig = RanksConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    slurm: SlurmConfig = SlurmConfig()

    @property
    def decay_until(self) -> int | None:
        """The step at which the rate reaches 0, if it decays."""
        if self.train.decay == "none":
            return None
        return self.steps if self.train.decay_until == "auto" else self.train.decay_until

    @property
    def warmup_steps(self) -> int:
        steps = self.decay_until or self.steps
        return self.train.warmup_steps or math.ceil(self.train.warmup_ratio * steps)

    @property
    def training_sets(self) -> dict[str, "Config"]:
        """The config as each training set sees it, by the set's name. `data.path` has no name."""
        return training_views(self)

    @property
    def eval_sets(self) -> dict[str, "Config"]:
        """The config as each held-out set sees it, by the set's name. `eval.path` has no name."""
        return held_out_views(self)

    @property
    def views(self) -> dict[str, "Config"]:
        """Both kinds together, by keys such as `data.path` and `eval.sets.aime`.

        Ask these about rewards, tools and episodes. The config's own are only their defaults.
        """
        views = {set_key(name, False): view for name, view in self.training_sets.items()}
        return views | {set_key(name, True): view for name, view in self.eval_sets.items()}

    @property
    def set_weights(self) -> dict[str, Weight]:
        return {name: own.weight for name, own in self.data.sets.items()} or {"": 1.0}

    @property
    def repeats_rollout(self) -> bool:
        """Whether the samples too must be the same bits, and not only what is learned from them."""
        return self.reproducible is True

    @property
    def is_supervised(self) -> bool:
        """Whether the rows hold the answers, so that nothing is sampled or scored."""
        return self.train.loss == "sft" and not self.eval.only

    @property
    def versions_kept(self) -> int:
        return min(self.rollout.version_lag, self.steps) + 1

    @property
    def has_interim_weights(self) -> bool:
        """Whether a step makes more than one update."""
        return self.train.updates_per_step * self.train.epochs > 1

    @property
    def keeps_pretrained(self) -> bool:
        """Whether the weights that the model came with are needed after the first update."""
        return bool(self.lora.rank or self.train.kl_coef)

    @property
    def named_rewards(self) -> dict[str, RewardConfig]:
        """Each reward in its long form, by the name that its metrics have."""
        entries = self.rewards
        if not (entries or self.train.teacher or self.scores_itself or self.is_supervised):
            entries = ["by_data_source"]
        named = {}
        seen = Counter[str]()
        for entry in entries:
            reward = RewardConfig(function=entry) if isinstance(entry, str) else entry
            usual = reward.function.rpartition(":")[2] or str(reward.model).rpartition("/")[2]
            name = reward.name or usual
            seen[name] += 1
            if seen[name] > 1:
                name = f"{name}_{seen[name]}"
            named[name] = reward
        return named

    @property
    def reward_functions(self) -> dict[str, RewardConfig]:
        return {name: reward for name, reward in self.named_rewards.items() if reward.function}

    @property
    def frozen_models(self) -> dict[str, str]:
        """The models that score each group: a reward's by its name, and a teacher as TEACHER."""
        if self.rollout.replay_from:
            return {}
        models: dict[str, str] = {}
        for key, view in self.views.items():
            for name, reward in view.named_rewards.items():
                if reward.model and reward.model not in models.values():
                    models[f"{key}.{name}" if name in models else name] = reward.model
        if self.train.teacher:
            models[TEACHER] = self.train.teacher
        return models

    @property
    def has_turns(self) -> bool:
        """Whether a sample can have more than one turn."""
        return self.tools.has_turns or self.agent.is_given or bool(self.rollout.episode)

    @property
    def scores_itself(self) -> bool:
        """Whether an episode may bring a score of its own."""
        return bool(self.tools.environment or self.agent.function)

    @property
    def makes_own_prompts(self) -> bool:
        """Whether a live process of the user's says what the model reads."""
        return bool(self.tools.environment) or self.agent.is_given

    @property
    def has_agents(self) -> bool:
        return self.agent.is_given and not self.rollout.replay_from

    @property
    def any_set_has_turns(self) -> bool:
        return any(view.has_turns for view in self.views.values())

    @property
    def has_environments(self) -> bool:
        return bool(self.tools.environment and not self.rollout.replay_from)

    @property
    def uses_sandbox(self) -> bool:
        """Whether the config shows that code runs in the sandbox. The user's own code may too."""
        if self.rollout.replay_from:
            return False
        for view in self.views.values():
            rewards = [reward.function for reward in view.reward_functions.values()]
            if "unit_tests" in rewards or "python" in view.tools.functions or view.agent.command:
                return True
        return self.sandbox != SandboxConfig()

    @property
    def engines(self) -> dict[str, Engine]:
        """The rollout engine and the training backend, by the key that chooses each."""
        return {"rollout.engine": self.rollout.traits, "train.backend": self.train.traits}

    def cell_size(self, auto_shards: int = 1) -> int:
        """The ranks of a cell, if the memory plan makes `auto_shards` of `train.shards: auto`."""
        shards = auto_shards if self.train.shards == "auto" else self.train.shards
        return math.lcm(shards, self.rollout.tensor_parallel)

    def check_split(self, workers: int) -> None:
        """Refuse a policy, or cells, that this many workers cannot have."""
        self.ranks.check_split(workers)
        engine = self.rollout.tensor_parallel
        counts = [(workers, "workers")]
        counts += [(count, "trainers") for count in self.ranks.named_trainers]
        for count, what in counts:
            if count % engine:
                raise InputError(
                    f"rollout.tensor_parallel is {engine}, which does not divide {count} {what}."
                )
        cell = self.cell_size()
        cause = f"train.shards is {self.train.shards}"
        if cell != self.train.shards:
            cause += f" and rollout.tensor_parallel is {engine}"
        cause += f", so a cell has {cell} ranks"
        if cell > workers:
            raise InputError(
                f"{cause}, and this job has {workers}. Use more ranks, or train.shards=auto."
            )
        for trainers in self.ranks.named_trainers:
            if trainers % cell:
                raise InputError(f"{cause}. That does not divide {trainers} trainers.")

    def get(self, dotted_key: str) -> Any:
        return operator.attrgetter(dotted_key)(self)

    def leaves_out(self, dotted_key: str) -> bool:
        """Whether the key has its value by default, since no file or override has named it."""
        section, _, name = dotted_key.rpartition(".")
        owner = getattr(self, section) if section else self
        return name not in owner.model_fields_set

    @model_validator(mode="before")
    @classmethod
    def _allow_shorthand(cls, values: Any) -> Any:
        """Read an empty section as its defaults, and `steps: 0` as no steps given."""
        if not isinstance(values, dict):
            return values
        empty: dict[str, Any] = {name: {} for name in sections() if values.get(name) is None}
        # A stored config has 0 where the steps are yet to follow from the data, or there are none.
        is_eval_only = isinstance(values.get("eval"), dict) and values["eval"].get("only")
        if values.get("steps") == 0 and (is_eval_only or values.get("epochs")):
            values = {key: value for key, value in values.items() if key != "steps"}
        return values | empty

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        self._check_sets()
        if not (self.steps or self.epochs or self.eval.only):
            raise ValueError("steps is required, or else epochs")
        if self.eval.only and not self.eval_sets:
            raise ValueError("there is nothing to evaluate. Set eval.path or eval.sets")
        self._check_reward_names()
        if self.rollout.prompts_per_step % self.train.updates_per_step:
            raise ValueError(
                f"train.updates_per_step is {self.train.updates_per_step}, which does not cut the "
                f"{self.rollout.prompts_per_step} rollout.prompts_per_step into equal parts"
            )
        for tools in (view.tools for view in self.views.values()):
            if tools.has_turns and self.rollout.ignore_eos and not tools.max_turn_tokens:
                raise ValueError(
                    "under rollout.ignore_eos no turn ends, so no tool would be called"
                )
        if self.rollout.fixed_unit > self.rollout.max_groups:
            raise ValueError(
                "rollout.prompts_per_unit holds more samples than rollout.max_sequences allows"
            )
        if self.is_supervised and self.reproducible == "replay":
            raise ValueError("train.loss=sft samples nothing to replay. Set reproducible=true")
        if self.is_supervised and self.train.average == "max_tokens":
            raise ValueError("train.loss=sft has no limit for train.average=max_tokens to go by")
        if self.repeats_rollout and self.rollout.is_first_done:
            raise ValueError(
                "under rollout.order=first_done the clock decides what a step trains on. Set "
                "reproducible=replay, which repeats a run from its stored samples"
            )
        if self.repeats_rollout and self.rollout.traits.extra:
            raise ValueError(
                f"{self.rollout.engine} cannot promise the same samples. Set reproducible=replay, "
                "or rollout.engine=torch"
            )
        return self

    def _check_sets(self) -> None:
        if self.data.path and self.data.sets:
            raise ValueError("data.sets takes the place of data.path. Make a set of that path")
        for name, view in self.training_sets.items():
            if not (view.data.path or view.tools.environment or view.agent.function):
                raise ValueError(f"{'data.sets.' + name if name else 'data'}.path is required")
        for name, held_out in self.eval.sets.items():
            has_environment = held_out.tools and held_out.tools.environment
            has_agent = held_out.agent and held_out.agent.function
            if not (held_out.path or has_environment or has_agent):
                raise ValueError(f"eval.sets.{name}.path is required")
        weights = self.set_weights.values()
        for step in weight_steps(weights):
            if not sum(weight_at(weight, step) for weight in weights):
                raise ValueError(f"data.sets: at step {step} every weight is 0")

    def _check_reward_names(self) -> None:
        """Refuse a key that names a reward which its sets do not have."""
        for name, view in (self.eval_sets or {"": self}).items():
            own = self.eval.sets.get(name)
            is_own = own and (own.pass_reward or own.rewards is not None)
            key = f"eval.sets.{name}.pass_reward" if is_own else "eval.pass_reward"
            _check_is_a_reward(key, view.eval.pass_reward, [view])
        trained = list(self.training_sets.values())
        if trained:
            _check_is_a_reward("rollout.flat_reward", self.rollout.flat_reward, trained)


def _check_is_a_reward(key: str, name: str | None, views: list[Config]) -> None:
    # An agent names its scores only as it returns them.
    if not name or any(view.agent.function for view in views):
        return
    names: list[str] = []
    for view in views:
        names += filter(None, [*view.named_rewards, view.tools.environment_name])
    if name not in names:
        raise ValueError(f"{key} is {name}, and the rewards are {', '.join(dict.fromkeys(names))}")


@cache
def sections(schema: type[Section] = Config) -> dict[str, type[Section]]:
    """Return a schema's sections, by key."""
    return {
        name: field.annotation
        for name, field in schema.model_fields.items()
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
    }


def dotted_keys(schema: type[Section] = Config) -> list[str]:
    """List every setting, as an override names it."""
    nested = sections(schema)
    keys = [name for name in schema.model_fields if name not in nested]
    for name, section in nested.items():
        keys += [f"{name}.{key}" for key in section.model_fields]
    return keys
