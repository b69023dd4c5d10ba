"""The coordinator for a backend whose trainers move together, as ZeRO-3's do.

A step's team is its last ranks, and the policy says how many. The team is settled as the step
begins. It trains in rounds, in which every member gets a unit, if need be an empty one.
"""

from rankshift.schedule.coordinator import Coordinator, Orders
from rankshift.schedule.messages import Disband, Role, Team
from rankshift.schedule.policies import Policy
from rankshift.schedule.state import Plan, Rank

# Each team keeps a communicator, with its buffers, on its members' GPUs.
MOST_KEPT_TEAMS = 3


def make_coordinator(plan: Plan, policy: Policy) -> Coordinator:
    if plan.smallest_team:
        return LockstepCoordinator(plan, policy)
    return Coordinator(plan, policy)


class LockstepCoordinator(Coordinator):
    def __init__(self, plan: Plan, policy: Policy) -> None:
        super().__init__(plan, policy)
        self._settled_step: int | None = None
        self._team = Team(0, ())
        self._reason = ""
        """Why the policy has chosen this step's team size."""
        self._kept: dict[int, tuple[int, ...]] = {}
        """The teams that have a process group, by their size, the longest unused first."""

    def _hand_out(self, reporter: Rank | None) -> Orders:
        orders: Orders = []
        if self._settled_step != self.state.step:
            orders += self._settle_team()
        orders += self._feed_samplers()
        orders += self._next_round()
        return orders

    def _settle_team(self) -> Orders:
        """Ask the policy for this step's team size. A new size may push out the oldest team."""
        state = self.state
        self._settled_step = state.step
        state.team_size, self._reason = self.policy.team_size(state)
        if len(self._team.members) != state.team_size:
            self._team = Team(self._team.number, ())
        if state.team_size not in self._kept and len(self._kept) == MOST_KEPT_TEAMS:
            # The members have just been sent the update, so none has to wait for another.
            oldest_size = next(iter(self._kept))
            members = self._kept.pop(oldest_size)
            return [(index, Disband(members)) for index in members]
        return []

    def _update_is_due(self) -> bool:
        # A member with an empty unit settles no group, and may report last.
        ranks = (self.state.ranks[index] for index in self._team.members)
        return super()._update_is_due() and not any(rank.training for rank in ranks)

    def _samplers_per_step(self) -> float:
        outsiders = self.plan.workers - self.state.team_size
        return outsiders or self.plan.workers

    def _may_generate(self, rank: Rank) -> bool:
        # A team of all ranks first generates its own step.
        outsiders = self.plan.workers - self.state.team_size
        return rank.index < outsiders if outsiders else self.state.step_is_waiting

    def _feed_samplers(self) -> Orders:
        state = self.state
        if not state.waiting:
            return []
        orders: Orders = []
        free = [rank for role in Role for rank in state.free[role].values()]
        for rank in free:
            if state.waiting and self._may_generate(rank):
                is_move = self._employ(rank, Role.ROLLOUT)
                reason = self._reason if is_move else ""
                orders.append((rank.index, self._sampling.begin(rank, reason)))
        orders += self._sampling.top_up(self._may_generate)
        return orders

    def _next_round(self) -> Orders:
        """Give every member a unit, if there are enough groups and all members can take one."""
        state = self.state
        size = state.team_size
        ready = state.ready
        members = state.ranks[-size:]
        # A member that had to generate a later turn would lose its shard of the gradient.
        if size == self.plan.workers and not state.step_is_generated:
            return []
        if not ready or len(ready) < min(size * self.plan.cell, self._unsettled):
            return []
        if not all(state.can_take(rank, Role.TRAINING) for rank in members):
            return []
        indexes = tuple(rank.index for rank in members)
        if indexes != self._team.members or any(rank.role is Role.ROLLOUT for rank in members):
            self._team = Team(self._team.number + 1, indexes)
            # Putting it in anew marks the team as the latest used.
            self._kept[size] = self._kept.pop(size, indexes)
        # Every round gathers all weights, so rounds are as full as a micro-batch allows.
        limit = max(1, len(ready) // (size * self.plan.cell))
        orders: Orders = []
        for rank in members:
            is_move = self._employ(rank, Role.TRAINING)
            reason = self._reason if is_move else ""
            orders.append((rank.index, self._take_unit(rank, limit, reason, self._team)))
        return orders
