"""The policy that a config names. A user's own is held to the rules, and blamed by its file."""

from collections.abc import Callable
from typing import Any

from rankshift.config.job import RanksConfig
from rankshift.errors import InputError, JobError
from rankshift.schedule.cells import Cells
from rankshift.schedule.elastic import Elastic
from rankshift.schedule.messages import Role
from rankshift.schedule.policies import Colocated, Policy, Recruit, Scripted, Static
from rankshift.schedule.state import Plan, Rank, State
from rankshift.storage.code import Code
from rankshift.usercode.functions import blamed_on, find

# A longer delay is asked for again, so that one without end is found out.
_LONGEST_DELAY_S = 5.0


def make_policy(config: RanksConfig, code: Code, cells: Cells) -> Policy:
    """Build the policy. The config counts ranks, and a policy counts cells."""
    match config:
        case RanksConfig(policy="static", trainers=int(trainers)):
            return Static(trainers // cells.size)
        case RanksConfig(policy="scripted", script=list(script)):
            return Scripted([trainers // cells.size for trainers in script])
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
        if hasattr(kind, "team_size"):
            raise InputError(
                f"ranks.policy: {name} defines team_size, which is no longer asked. Delete that "
                "method, and choose the trainers in recruit: each Rank is a whole cell of "
                "train.shards ranks."
            )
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
            # The coordinator passes over a barred rank, which a policy need not know about.
            if not (state.can_take(rank, role) or state.is_barred(rank, role)):
                raise ValueError
            latest = state.now + _LONGEST_DELAY_S
            return Recruit(rank, str(answer.reason or self), min(answer.not_before, latest))

        wanted = "None or the Recruit of a rank that state.can_take"
        return self._ask("recruit", (role, state), wanted, checked)

    def keeps(self, rank: Rank, state: State) -> bool:
        return self._ask("keeps", (rank, state), "true or false", bool)

    def samplers(self, state: State) -> float:
        return self._ask("samplers", (state,), "a number", lambda n: min(max(1, n), 1e6))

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
