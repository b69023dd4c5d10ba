"""The `elastic` policy. It has no settings: every threshold is a share of something measured.

While a switch is cheap, a free rank takes whatever work there is. When a switch is dear, the ranks
keep a split, and change it only for a gain that will repay the switch. In `first_done` order
balance.py finds that split.
"""

from rankshift.schedule import balance
from rankshift.schedule.messages import Role
from rankshift.schedule.policies import Policy, Recruit
from rankshift.schedule.state import Rank, State

# Moving freely costs a rank up to two switches a step. Up to this share of a step, that pays.
_CHEAP_SHARE = 0.03
# Rewards or tools that take more than this share of a step make it urgent to start generating.
_SLOW_REWARD_SHARE = 0.05
# How many steps a measured load is trusted to last.
_HORIZON_STEPS = 16
# A step on at most this many ranks gains more from large batches than it loses to its slowest.
_FEW_RANKS = 4


class Elastic(Policy):
    def recruit(self, role: Role, state: State) -> Recruit | None:
        if _keeps_balance(state):
            return balance.recruit(role, state)
        other_has_work = state.backlog(role.other) > 0
        rank = state.longest_idle(role)
        if rank:
            is_needed_elsewhere = other_has_work and _urgency(role.other, state)
            return None if is_needed_elsewhere else Recruit(rank)
        rank = state.longest_idle(role.other)
        if not rank:
            return None
        if other_has_work:
            reason = _urgency(role, state)
            return Recruit(rank, reason) if reason else None
        return _move_when_idle(rank, role, state)

    def samplers(self, state: State) -> float:
        plan = state.plan
        if plan.is_first_done:
            return max(1, state.members[Role.ROLLOUT]) if _keeps_balance(state) else plan.workers
        rollout_s = _work_s(Role.ROLLOUT, state)
        if not rollout_s:
            return plan.workers
        train_s = _work_s(Role.TRAINING, state)
        balanced = max(1, plan.workers * rollout_s / (rollout_s + train_s))
        if not _is_cheap(state):
            return max(balanced, state.members[Role.ROLLOUT])
        # `lag + 1` steps are in flight, so each can have its own ranks, and them fuller batches.
        own_ranks = plan.workers / (plan.lag + 1)
        return own_ranks if own_ranks <= _FEW_RANKS else max(own_ranks, balanced)


def _keeps_balance(state: State) -> bool:
    """Whether balance.py decides the split."""
    plan = state.plan
    if not plan.is_first_done or plan.lag == 0 or plan.workers == 1:
        return False
    # A few ranks cannot be split finely, and do better to take turns, if that is cheap.
    is_measured = bool(state.rates.switch_s.units)
    takes_turns = plan.workers <= _FEW_RANKS and (_is_cheap(state) or not is_measured)
    return not takes_turns


def _repays(gain_per_step_s: float, state: State) -> bool:
    steps_ahead = min(_HORIZON_STEPS, max(0, state.plan.steps - state.step))
    # The rank must come back some day, so a move pays for two switches.
    return gain_per_step_s * steps_ahead > 2 * state.rates.switch_s.value


def _urgency(role: Role, state: State) -> str | None:
    """Why a rank should take this role although its own has work, if it should."""
    if not _is_cheap(state):
        return _shortage(role, state)
    wait_s = state.rates.wait_s.value
    if role is Role.ROLLOUT and wait_s > _SLOW_REWARD_SHARE * _step_s(state):
        return f"rewards or tools take {wait_s:.2g} s, so samples must start early"
    return None


def _move_when_idle(rank: Rank, role: Role, state: State) -> Recruit:
    """Recruit a rank whose own role has no work: now, or once it has been idle long enough."""
    plan = state.plan
    switch_s = state.rates.switch_s.value
    backlog = state.backlog(role)
    if not state.members[role]:
        return Recruit(rank, f"no rank is in {role}")
    reason = _shortage(role, state)
    if reason:
        return Recruit(rank, reason)
    if role is Role.TRAINING and state.step + plan.lag + 1 >= plan.steps:
        backlog_s = backlog / plan.groups_per_step * _work_s(role, state) / state.members[role]
        if state.step + 1 < plan.steps or backlog_s > switch_s:
            return Recruit(rank, "the run has nothing left to generate")
    # A dear move that the rates do not call for waits until they are plainly wrong.
    patience_s = switch_s if _is_cheap(state) else 2 * switch_s + _step_s(state)
    reason = f"it is idle, {role} has a backlog of {backlog}, and a switch takes {switch_s:.2g} s"
    return Recruit(rank, reason, not_before=rank.free_since + patience_s)


def _shortage(role: Role, state: State) -> str | None:
    """A reason to move a rank to this role, if that shortens the steps by more than it costs."""
    members = state.members[role]
    others = state.members[role.other]
    other_s = _work_s(role.other, state)
    if others <= 1 or not other_s:
        return None
    if not members:
        return f"no rank is in {role}"
    now_s = _work_s(role, state) / members
    then_s = other_s / (others - 1)
    if not _repays(now_s - then_s, state):
        return None
    return f"{role} needs {now_s:.3g} s a step, and {role.other} only {then_s:.3g} s without it"


def _work_s(role: Role, state: State) -> float:
    """Rank-seconds that a step takes in this role, with the waiting that it cannot avoid."""
    rates = state.rates
    members = state.members[role]
    if role is Role.TRAINING:
        # Trainers do not finish together: most wait for a good part of the last round.
        return rates.step_work_s(role) + 0.75 * rates.round_s * members
    # No more than `lag + 1` steps can be on their way, however long their slowest samples take.
    latency_s = (rates.latency_s.value + rates.round_s) / (state.plan.lag + 1)
    return max(rates.step_work_s(role), latency_s * members)


def _step_s(state: State) -> float:
    """How long a step would take if no rank ever waited."""
    return sum(map(state.rates.step_work_s, Role)) / state.plan.workers


def _is_cheap(state: State) -> bool:
    """Whether a switch has been measured, and takes so little that ranks can move freely."""
    # A cell that may not come back before the update pays far more than the switch.
    if not state.plan.may_leave_in_mid_step:
        return False
    switch_s = state.rates.switch_s
    return bool(switch_s.units) and 2 * switch_s.value <= _CHEAP_SHARE * _step_s(state)
