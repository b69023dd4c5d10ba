"""`elastic` in `first_done` order, where samplers never run dry, and so must be told to move.

A sampler is busy with any batch, full or thin, so its time says nothing about the split. What does
is the rate at which scored groups arrive: the trainers are as many as keep up with that.
"""

from rankshift.schedule.messages import Role
from rankshift.schedule.policies import Recruit
from rankshift.schedule.state import State

# The share of the backlog that the trainers should clear in one step, beside what arrives.
_CATCHING_UP = 0.15
# The rate of arrival wavers by about this share, and a move should not follow that.
_NOISE = 0.04


def trainers_needed(state: State) -> float:
    tokens_per_s, step_s = state.rates.arrivals(state.now)
    return state.rates.training_s(tokens_per_s + _CATCHING_UP * state.untaken_tokens / step_s)


def pays(ranks: float, reread_s: float, state: State) -> bool:
    """Whether a role that is so many ranks short repays a move there and back within a step."""
    beyond_doubt = ranks - 0.5 - _NOISE * state.members[Role.TRAINING]
    return beyond_doubt * state.rates.arrivals(state.now)[1] > (
        2 * state.rates.switch_s.value + reread_s
    )


def recruit(role: Role, state: State) -> Recruit | None:
    if rank := state.longest_idle(role):
        return Recruit(rank)
    members, rank = state.members, state.longest_idle(role.other)
    if role is Role.ROLLOUT and not rank:
        return None
    short = (needed := trainers_needed(state)) - members[Role.TRAINING]
    reason = (
        f"scored groups arrive for {needed:.1f} trainers, and there are {members[Role.TRAINING]}"
    )
    if role is Role.ROLLOUT:
        is_spare = members[Role.TRAINING] > 1 and pays(-short, 0, state)
        return Recruit(rank, reason) if rank and (is_spare or not members[role]) else None
    if rank and not state.waiting:
        return Recruit(rank, "it has nothing to generate")
    if members[role] and not (members[Role.ROLLOUT] > 1 and pays(short, 0, state)):
        return None
    rank = rank or state.lightest_sampler()
    is_worth_it = rank and (not members[role] or pays(short, rank.reread_s, state))
    return Recruit(rank, reason) if rank and is_worth_it else None


def team_size(state: State) -> tuple[int, str]:
    plan, size, needed = state.plan, state.team_size, trainers_needed(state)
    reread_s = max(rank.reread_s for rank in state.ranks) if needed > size else 0
    # Every member shards anew when one comes or goes.
    if pays(abs(needed - size), reread_s + size * state.rates.switch_s.value, state):
        size = max(min(round(needed), plan.workers - 1), plan.smallest_team or 1)
    return size, f"scored groups arrive for {needed:.1f} trainers"
