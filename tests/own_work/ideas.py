"""Policies and advantages with the mistakes that people make."""

import random

from rankshift import Policy, Recruit, Role


class Raises(Policy):
    def recruit(self, role, state):
        return 1 / 0


class NeverTrains(Policy):
    def recruit(self, role, state):
        rank = state.longest_idle(Role.ROLLOUT)
        return Recruit(rank) if rank and role is Role.ROLLOUT else None


class SizesTeams(NeverTrains):
    def team_size(self, state):
        return 1, "one is enough"


class AlwaysLater(NeverTrains):
    def recruit(self, role, state):
        return Recruit(state.ranks[0], not_before=state.now + 1)


class TakesTheBusy(NeverTrains):
    def recruit(self, role, state):
        return Recruit(state.ranks[0])


def one_too_few(rewards):
    return rewards[1:]


def by_lot(rewards):
    """An advantage that leaves other samples out each time it is asked."""
    return [random.SystemRandom().choice([0.0, reward + 1]) for reward in rewards]
