"""What the simulator is told: a job's shape, its costs and its load. See docs/simulating.md."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from rankshift.config.base import Count, NotNegative, Positive, Section
from rankshift.config.job import PolicyName
from rankshift.config.learning import RolloutConfig
from rankshift.schedule.state import Plan

Share = Annotated[float, Field(ge=0, le=1)]


class Costs(Section):
    """Seconds on one rank."""

    prompt_token: NotNegative
    decode_step: NotNegative
    decode_row: NotNegative
    train_group: NotNegative = 0.0
    train_prompt_token: NotNegative
    train_completion_token: NotNegative
    update: NotNegative
    switch: NotNegative
    message: Positive = 0.002
    jitter: Share = 0.0

    def train_s(self, group: "GroupShape") -> float:
        completions_s = self.train_completion_token * sum(group.lengths)
        return self.train_group + self.train_prompt_token * group.prompt_tokens + completions_s


@dataclass(frozen=True, slots=True)
class GroupShape:
    prompt_tokens: int
    lengths: Sequence[int]
    informative: bool
    score_seconds: float


Steps = Sequence[Sequence[GroupShape]]


class Phase(Section):
    """A stretch of a run in which groups are alike."""

    prompt_tokens: Count
    completion_tokens: Count
    spread: Annotated[float, Field(ge=0, le=10)] = 0.0
    informative: Share = 1.0
    score_seconds: NotNegative = 0.0
    slow_share: Share = 1.0

    def draw(self, rng: random.Random, samples: int, longest: int) -> GroupShape:
        length = round(rng.lognormvariate(math.log(self.completion_tokens), self.spread))
        return GroupShape(
            self.prompt_tokens,
            [max(1, min(length, longest))] * samples,
            rng.random() < self.informative,
            self.score_seconds * (rng.random() < self.slow_share),
        )


class Ranks(Section):
    policy: PolicyName = "elastic"
    """One of the user's own joins those that are compared."""


class Scenario(Section):
    workers: Count = 8
    steps: Count
    reproducible: bool = False
    lockstep: bool = False
    micro_batch_tokens: Count = 4096
    rollout: RolloutConfig = RolloutConfig()
    ranks: Ranks = Ranks()
    costs: Costs
    phases: list[Phase] = Field(default_factory=list)

    def plan(self, workers: int) -> Plan:
        rollout, team = self.rollout, 1 if self.lockstep else None
        sizes = workers, self.steps, rollout.prompts_per_step, rollout.lag, rollout.max_groups
        unit = rollout.fixed_unit if self.reproducible else None
        return Plan(*sizes, self.micro_batch_tokens, unit, smallest_team=team)


def draw_steps(phases: Sequence[Phase], steps: int, rollout: RolloutConfig, seed: int = 0) -> Steps:
    """Each step's groups. The phases follow one another, and take equal parts of the run."""
    rng, size = random.Random(seed), (rollout.samples_per_prompt, rollout.max_new_tokens)
    return [
        [
            phases[step * len(phases) // steps].draw(rng, *size)
            for _ in range(rollout.prompts_per_step)
        ]
        for step in range(steps)
    ]
