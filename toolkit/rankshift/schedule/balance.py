"""The `elastic` policy in `first_done` order, where samplers never run dry and must be moved.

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
    """How many trainers would keep up with the scored groups, and slowly clear the backlog."""
    tokens_per_s, step_s = state.rates.arrivals(state.now)
    backlog_tokens_per_s = _CATCHING_UP * state.untaken_tokens / step_s
    return state.rates.training_s(tokens_per_s + backlog_tokens_per_s)


def pays(ranks: float, reread_s: float, state: State) -> bool:
    """Whether a role that is so many ranks short repays a move there and back within a step."""
    beyond_doubt = ranks - 0.5 - _NOISE * state.members[Role.TRAINING]
    _, step_s = state.rates.arrivals(state.now)
    cost_s = 2 * state.rates.switch_s.value + reread_s
    return beyond_doubt * step_s > cost_s


def recruit(role: Role, state: State) -> Recruit | None:
    rank = state.longest_idle(role)
    if rank:
        return Recruit(rank)
    if role is Role.ROLLOUT:
        return _move_a_trainer(state)
    return _move_a_sampler(state)


def _move_a_trainer(state: State) -> Recruit | None:
    """Recruit an idle trainer for rollout, if it can be spared or no rank generates."""
    rank = state.longest_idle(Role.TRAINING)
    if not rank:
        return None
    trainers = state.members[Role.TRAINING]
    needed = trainers_needed(state)
    is_spare = trainers > 1 and pays(trainers - needed, 0, state)
    if is_spare or not state.members[Role.ROLLOUT]:
        return Recruit(rank, _reason(needed, trainers))
    return None


def _move_a_sampler(state: State) -> Recruit | None:
    """Recruit a sampler for training: an idle one, or else the cheapest to preempt."""
    rank = state.longest_idle(Role.ROLLOUT)
    if rank and not state.waiting:
        return Recruit(rank, "it has nothing to generate")
    trainers = state.members[Role.TRAINING]
    needed = trainers_needed(state)
    missing = needed - trainers
    if trainers and not (state.members[Role.ROLLOUT] > 1 and pays(missing, 0, state)):
        return None
    rank = rank or state.lightest_sampler()
    if rank and (not trainers or pays(missing, rank.reread_s, state)):
        return Recruit(rank, _reason(needed, trainers))
    return None


def _reason(needed: float, trainers: int) -> str:
    return f"scored groups arrive for {needed:.1f} trainers, and there are {trainers}"
