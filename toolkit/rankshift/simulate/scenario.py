"""What the simulator is told: a job's shape, its costs and its load. See docs/scheduling.md."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from rankshift.config.base import Count, NotNegative, Positive, Section, Share
from rankshift.config.job import PolicyName
from rankshift.config.learning import RolloutConfig, TrainConfig
from rankshift.errors import InputError
from rankshift.schedule.plans import plan_for
from rankshift.schedule.state import Plan
from rankshift.schedule.traffic import Traffic
from rankshift.train.batching import count_pairs
from rankshift.train.setup import TrainingSetup

OF_TRAIN = {"micro_batch_tokens", "updates_per_step", "epochs"}


class Costs(Section):
    """The seconds that each piece of work takes on one rank."""

    prompt_token: NotNegative
    decode_step: NotNegative
    decode_row: NotNegative
    decode_context_token: NotNegative = 0.0
    train_group: NotNegative = 0.0
    train_pass: NotNegative = 0.0
    train_prompt_token: NotNegative
    train_completion_token: NotNegative
    train_pair: NotNegative = 0.0
    update: NotNegative
    update_parameter: NotNegative = 0.0
    update_byte: NotNegative = 0.0
    switch: NotNegative
    message: Positive = 0.002
    jitter: Share = 0.0

    def train_s(self, group: "GroupShape") -> float:
        completions_s = self.train_completion_token * sum(group.lengths)
        completions_s += self.train_pair * count_pairs(group.prompt_tokens, group.lengths)
        return self.train_group + self.train_prompt_token * group.prompt_tokens + completions_s


@dataclass(frozen=True, slots=True)
class GroupShape:
    prompt_tokens: int
    lengths: Sequence[int]
    informative: bool
    score_seconds: float
    turns: Sequence[int] = ()
    """Each sample's turns, if any sample has several. They are taken to be equally long."""
    tool_seconds: float = 0.0

    def end(self, number: int, tokens: int) -> int:
        """The length at which a sample that has so many tokens next ends a turn."""
        length = self.lengths[number]
        a_turn = math.ceil(length / self.turns[number]) if self.turns else length
        return min(length, (tokens // a_turn + 1) * a_turn)


Steps = Sequence[Sequence[GroupShape]]


class Phase(Section):
    """A stretch of a run in which groups are alike."""

    prompt_tokens: Count
    completion_tokens: Count
    spread: Annotated[float, Field(ge=0, le=10)] = 0.0
    sample_spread: Annotated[float, Field(ge=0, le=10)] = 0.0
    turns: Count = 1
    tool_seconds: NotNegative = 0.0
    informative: Share = 1.0
    score_seconds: NotNegative = 0.0
    slow_share: Share = 1.0

    def draw(self, rng: random.Random, samples: int, longest: int) -> GroupShape:
        middle = rng.normalvariate(math.log(self.completion_tokens), self.spread)
        if self.sample_spread:
            logs = [rng.gauss(middle, self.sample_spread) for _ in range(samples)]
        else:
            logs = [middle] * samples
        is_informative = rng.random() < self.informative
        is_slow = rng.random() < self.slow_share
        return GroupShape(
            prompt_tokens=self.prompt_tokens,
            lengths=[max(1, min(round(math.exp(log)), longest)) for log in logs],
            informative=is_informative,
            score_seconds=self.score_seconds if is_slow else 0.0,
            turns=[self.turns] * samples if self.turns > 1 else (),
            tool_seconds=self.tool_seconds,
        )


class Ranks(Section):
    policy: PolicyName = "elastic"
    """A policy of the user's own is compared with the built-in ones."""


class Scenario(Section):
    workers: Count = 8
    steps: Count
    reproducible: bool | Literal["replay"] = False
    shards: Count = 1
    may_leave_in_mid_step: bool = True
    max_rank_tokens: Count | None = None
    micro_batch_tokens: Count = 4096
    packed: bool = True
    supervised: bool = False
    updates_per_step: Count = 1
    epochs: Count = 1
    cache_tokens: Count | None = None
    parameters: Annotated[int, Field(ge=0)] = 0
    weight_bytes: Count = 2
    ranks_per_node: Count = 4
    rollout: RolloutConfig = RolloutConfig()
    ranks: Ranks = Ranks()
    costs: Costs
    phases: list[Phase] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _refuse_lockstep(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if values.get("lockstep"):
            raise InputError(
                "lockstep is no longer a key of a scenario. Replace it with `shards: N`, where N "
                "is the number of ranks that hold one model between them."
            )
        return {key: value for key, value in values.items() if key != "lockstep"}

    @property
    def samples(self) -> int:
        """The samples in a group. In supervised training a group is one row."""
        return 1 if self.supervised else self.rollout.samples_per_prompt

    @property
    def setup(self) -> TrainingSetup:
        # The largest power of two that divides the shards.
        most_split_ranks = self.shards & -self.shards
        return TrainingSetup(
            self.shards, max_rank_tokens=self.max_rank_tokens, most_split_ranks=most_split_ranks
        )

    @property
    def traffic(self) -> Traffic:
        gradient_bytes = 8 if self.reproducible else 4
        return Traffic(
            self.parameters, self.ranks_per_node, self.weight_bytes, gradient_bytes, self.shards
        )

    def update_s(self, workers: int, trainers: int) -> float:
        costs = self.costs
        moved = self.traffic.of_trainer(workers, max(self.shards, trainers))
        adamw_s = costs.update_parameter * self.parameters / workers
        return costs.update + adamw_s + costs.update_byte * moved

    def plan(self, workers: int) -> Plan:
        width = self.rollout.tensor_parallel
        if workers % width:
            raise InputError(f"rollout.tensor_parallel is {width}, and does not divide {workers}.")
        train = TrainConfig(
            loss="sft" if self.supervised else "dapo", **self.model_dump(include=OF_TRAIN)
        )
        plan = plan_for(self.rollout, train, self.reproducible, workers, self.steps, self.shards)
        if not plan.cells.count:
            raise InputError(
                f"shards is {self.shards}, so a cell has {plan.cells.size} ranks, and {workers} "
                "workers do not fill one. Simulate more workers, or fewer shards."
            )
        return replace(
            plan,
            micro_batch_tokens=self.setup.budget(self.micro_batch_tokens),
            trains_singly=plan.trains_singly or (self.shards > 1 and not self.packed),
            may_leave_in_mid_step=self.may_leave_in_mid_step,
        )

    def limit_s(self, steps: Steps, workers: int) -> float:
        """The run's least time: all work at full batches, divided by the ranks, plus updates."""
        costs = self.costs
        rows = 0
        context = 0.0
        rest_s = 0.0
        for group in chain.from_iterable(steps):
            rest_s += costs.prompt_token * group.prompt_tokens * self.rollout.tensor_parallel
            if group.informative:
                rest_s += costs.train_s(group) * self.epochs
            rows += sum(group.lengths) - len(group.lengths)
            context += sum((n - 1) * (group.prompt_tokens + n / 2) for n in group.lengths)
        fullest = max(self.rollout.max_sequences, self.rollout.samples_per_prompt)
        decode_steps = max(rows / fullest, context / (self.cache_tokens or math.inf))
        decode_s = decode_steps * costs.decode_step + rows * costs.decode_row
        decode_s += context * costs.decode_context_token
        updates = len(steps) * self.updates_per_step * self.epochs
        update_s = min(self.update_s(workers, trainers) for trainers in (1, workers))
        return (rest_s + decode_s * self.rollout.tensor_parallel) / workers + updates * update_s


def draw_steps(phases: Sequence[Phase], steps: int, rollout: RolloutConfig, seed: int = 0) -> Steps:
    """Each step's groups. The phases follow one another, and take equal parts of the run."""
    rng = random.Random(seed)
    drawn = []
    for step in range(steps):
        phase = phases[step * len(phases) // steps]
        groups = [
            phase.draw(rng, rollout.samples_per_prompt, rollout.max_new_tokens)
            for _ in range(rollout.prompts_per_step)
        ]
        drawn.append(groups)
    return drawn
