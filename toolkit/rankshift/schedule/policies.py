"""Policies decide roles and nothing else, so none of them can change what is learned."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from rankshift.config import RanksConfig
from rankshift.schedule.messages import Role
from rankshift.schedule.state import Rank, State


class Policy(Protocol):
    def role(self, rank: Rank, state: State) -> Role | None:
        """The role in which this rank takes its next work, or None to give it none for now."""

    def samplers(self, state: State) -> int:
        """How many ranks share one step's generation."""


@dataclass(frozen=True)
class Static:
    """The last `trainers` ranks train, and the others generate."""

    trainers: int

    def role(self, rank: Rank, state: State) -> Role:
        return Role.ROLLOUT if rank.index < self.samplers(state) else Role.TRAINING

    def samplers(self, state: State) -> int:
        return state.plan.workers - self.trainers


class Colocated:
    """All ranks generate a step, and then all train it."""

    def role(self, rank: Rank, state: State) -> Role | None:
        if state.step_is_waiting:
            return Role.ROLLOUT
        return Role.TRAINING if state.generated[state.step] == state.plan.groups_per_step else None

    def samplers(self, state: State) -> int:
        return state.plan.workers


@dataclass(frozen=True)
class Scripted:
    """Each step has as many trainers as a repeating list says."""

    script: Sequence[int]

    def role(self, rank: Rank, state: State) -> Role | None:
        trainers = self._trainers(state)
        if trainers == state.plan.workers and state.step_is_waiting:
            return Role.ROLLOUT
        if rank.index < state.plan.workers - trainers:
            return Role.ROLLOUT
        # Every trainer gets a first unit before any gets a second, so the script is what happens.
        must_wait = rank.index in state.trainers and len(state.trainers) < trainers
        return None if must_wait else Role.TRAINING

    def samplers(self, state: State) -> int:
        return state.plan.workers - self._trainers(state) or state.plan.workers

    def _trainers(self, state: State) -> int:
        return self.script[state.step % len(self.script)]


class Elastic:
    """A rank keeps its role while that has work, and moves when the other's backlog pays for it."""

    def role(self, rank: Rank, state: State) -> Role | None:
        role = rank.role or Role.ROLLOUT
        if state.backlog(role):
            return role
        other = Role.TRAINING if role is Role.ROLLOUT else Role.ROLLOUT
        if not state.busy[other]:
            return other
        backlog_s = state.backlog(other) * state.seconds_per_group[other].value / state.busy[other]
        # The rank must come back some day, so a move pays for two switches.
        return other if backlog_s >= 2 * state.switch_seconds.value else None

    def samplers(self, state: State) -> int:
        return state.plan.workers


def make_policy(config: RanksConfig) -> Policy:
    match config:
        case RanksConfig(policy="static", trainers=int(trainers)):
            return Static(trainers)
        case RanksConfig(policy="scripted", script=list(script)):
            return Scripted(script)
        case RanksConfig(policy="colocated"):
            return Colocated()
    return Elastic()
