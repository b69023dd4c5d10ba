"""Policies decide roles and nothing else. A `Rank` here is a whole cell."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rankshift.schedule.messages import Role
from rankshift.schedule.state import Plan, Rank, State


class Recruit(NamedTuple):
    rank: Rank
    reason: str = ""
    """The reason that is logged if the rank has to change role."""
    not_before: float = 0.0
    """If this lies ahead, the coordinator asks again at that time."""


class Policy(ABC):
    """Chooses the rank for each piece of work. docs/extending.md shows how to write a policy."""

    def first_role(self, index: int, plan: Plan) -> Role:
        return Role.ROLLOUT

    @abstractmethod
    def recruit(self, role: Role, state: State) -> Recruit | None:
        """Choose a rank that `state.can_take` this role's next work. Called while there is some."""

    def keeps(self, rank: Rank, state: State) -> bool:
        """Whether a busy rank may be given more work in its role."""
        return True

    def samplers(self, state: State) -> float:
        """How many ranks share one step's generation."""
        return state.plan.workers


@dataclass(frozen=True)
class Static(Policy):
    """The last `trainers` ranks train, and the others generate."""

    trainers: int

    def first_role(self, index: int, plan: Plan) -> Role:
        return Role.ROLLOUT if index < plan.workers - self.trainers else Role.TRAINING

    def recruit(self, role: Role, state: State) -> Recruit | None:
        rank = state.longest_idle(role)
        return Recruit(rank) if rank else None

    def samplers(self, state: State) -> float:
        return state.members[Role.ROLLOUT]


class Colocated(Policy):
    """All ranks generate a step, and then all train it."""

    def recruit(self, role: Role, state: State) -> Recruit | None:
        rank = state.longest_idle(role.other) or state.longest_idle(role)
        if role is not self._phase(state):
            return None
        if role is Role.TRAINING and not rank:
            rank = state.lightest_sampler()
        return Recruit(rank, f"step {state.step} is in its {role} phase") if rank else None

    def keeps(self, rank: Rank, state: State) -> bool:
        return rank.role is self._phase(state)

    def _phase(self, state: State) -> Role | None:
        if state.step_is_waiting:
            return Role.ROLLOUT
        return Role.TRAINING if state.step_is_generated else None


@dataclass(frozen=True)
class Scripted(Policy):
    """Each step has as many trainers as a repeating list says."""

    script: Sequence[int]

    def recruit(self, role: Role, state: State) -> Recruit | None:
        for rank in state.ranks:
            if state.can_take(rank, role) and self._role(rank, state) is role:
                trainers = self._trainers(state) * state.plan.cells.size
                return Recruit(rank, f"the script gives step {state.step} {trainers} trainers")
        return None

    def keeps(self, rank: Rank, state: State) -> bool:
        return rank.role is self._role(rank, state)

    def samplers(self, state: State) -> float:
        if self._all_take_turns(state):
            return state.plan.workers
        return state.plan.workers - self._trainers(state)

    def _all_take_turns(self, state: State) -> bool:
        """Whether the script leaves no rank to generate, so that the trainers must do it."""
        cells = state.plan.cells
        return self._trainers(state) * cells.size >= cells.ranks

    def _role(self, rank: Rank, state: State) -> Role | None:
        trainers = self._trainers(state)
        if self._all_take_turns(state) and state.step_is_waiting:
            return Role.ROLLOUT
        if rank.index < state.plan.workers - trainers:
            return Role.ROLLOUT
        # Every trainer gets a first round before any gets a second, so the script is what happens.
        must_wait = rank.index in state.trainers and len(state.trainers) < trainers
        return None if must_wait else Role.TRAINING

    def _trainers(self, state: State) -> int:
        return self.script[state.step % len(self.script)]
