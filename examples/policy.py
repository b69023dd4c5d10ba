"""A scheduling rule of your own: ranks.policy=examples/policy.py:StayWhileBusy"""

from rankshift import Policy, Recruit, Role, State


class StayWhileBusy(Policy):
    """A free rank keeps its role while that has work, and otherwise takes the other role's."""

    def recruit(self, role: Role, state: State) -> Recruit | None:
        if rank := state.longest_idle(role):
            return Recruit(rank)
        rank = state.longest_idle(role.other)
        if rank and not state.backlog(role.other):
            return Recruit(rank, reason=f"{role.other} has no work")
        return None
