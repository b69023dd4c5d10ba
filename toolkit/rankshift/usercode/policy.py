"""The policy that a config names. A user's own is held to the rules, and blamed by its file."""

from collections.abc import Callable
from typing import Any

from rankshift.config.job import RanksConfig
from rankshift.errors import InputError, JobError
from rankshift.schedule.elastic import Elastic
from rankshift.schedule.messages import Role
from rankshift.schedule.policies import Colocated, Policy, Recruit, Scripted, Static
from rankshift.schedule.state import Plan, Rank, State
from rankshift.storage.code import Code
from rankshift.usercode.functions import blamed_on, find

# A longer delay is asked for again, so that one without end is found out.
_LONGEST_DELAY_S = 5.0


def make_policy(config: RanksConfig, code: Code, cell: int = 1) -> Policy:
    """Build the policy. The config counts ranks, and a policy counts cells of `cell` ranks."""
    match config:
        case RanksConfig(policy="static", trainers=int(trainers)):
            return Static(trainers // cell)
        case RanksConfig(policy="scripted", script=list(script)):
            return Scripted([trainers // cell for trainers in script])
        case RanksConfig(policy="colocated"):
            return Colocated()
    return OwnPolicy(config.policy, code) if ":" in config.policy else Elastic()


class OwnPolicy(Policy):
    """Wraps a user's policy, and checks each of its answers."""

    def __init__(self, name: str, code: Code) -> None:
        self._name = name
        kind = find(name, code, "ranks.policy").call
        if not (isinstance(kind, type) and issubclass(kind, Policy)):
            raise InputError(f"ranks.policy: {name} is not a subclass of rankshift.Policy.")
        with blamed_on(f"the policy {name}"):
            self._own = kind()

    def __str__(self) -> str:
        return self._name

    def first_role(self, index: int, plan: Plan) -> Role:
        return self._ask("first_role", (index, plan), "a Role", Role)

    def recruit(self, role: Role, state: State) -> Recruit | None:
        def checked(answer: Recruit | None) -> Recruit | None:
            if answer is None:
                return None
            rank = state.ranks[answer.rank.index]
            if not state.can_take(rank, role):
                raise ValueError
            latest = state.now + _LONGEST_DELAY_S
            return Recruit(rank, str(answer.reason or self), min(answer.not_before, latest))

        wanted = "None or the Recruit of a rank that state.can_take"
        return self._ask("recruit", (role, state), wanted, checked)

    def keeps(self, rank: Rank, state: State) -> bool:
        return self._ask("keeps", (rank, state), "true or false", bool)

    def samplers(self, state: State) -> float:
        return self._ask("samplers", (state,), "a number", lambda n: min(max(1, n), 1e6))

    def team_size(self, state: State) -> tuple[int, str]:
        sizes = range(state.plan.smallest_team or 1, state.plan.workers + 1)

        def checked(answer: tuple[int, str]) -> tuple[int, str]:
            # This raises for a size that is not allowed, and makes an int of one such as 2.0.
            size = sizes[sizes.index(answer[0])]
            return size, str(answer[1] or self)

        return self._ask("team_size", (state,), f"({sizes[0]} to {sizes[-1]}, a reason)", checked)

    def _ask(
        self, method: str, given: tuple[Any, ...], wanted: str, read: Callable[..., Any]
    ) -> Any:
        """Call a method of the user's, and return its answer as `read` has checked it."""
        with blamed_on(f"the policy {self}"):
            answer = getattr(self._own, method)(*given)
        try:
            return read(answer)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise JobError(
                f"the policy {self}: {method} must return {wanted}. It returned {answer!r:.200}."
            ) from None
