"""What the coordinator knows. It alone writes here; policies read."""

from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass

from rankshift.schedule.messages import GroupId, Kind, Role, Scored
from rankshift.schedule.rates import Rates


@dataclass(frozen=True)
class Evaluation:
    """Held-out groups. They belong to a step that samples from the version in question."""

    groups: int
    every: int
    max_groups: int
    """How many one rank decodes at once or, in a reproducible run, always together."""
    first_version: int = 0
    """An earlier attempt has evaluated those before it."""


@dataclass(frozen=True)
class Plan:
    """The shape of a job."""

    workers: int
    steps: int
    groups_per_step: int
    lag: int
    max_groups: int
    """Groups that one rank decodes at once."""
    micro_batch_tokens: int
    fixed_unit: int | None = None
    """Set in a reproducible run: rollout units hold this many groups, and training units one."""
    first_step: int = 0
    smallest_team: int | None = None
    """Set where trainers move in lockstep: the fewest that can hold the model between them."""
    evaluation: Evaluation | None = None

    def version_for(self, step: int) -> int:
        return max(0, step - self.lag)

    @property
    def end(self) -> int:
        """The last versions are evaluated in steps from `steps` to here, which make no update."""
        return self.steps + self.lag + 1 if self.evaluation else self.steps

    def count(self, step: int, kind: Kind) -> int:
        """The step's groups of a kind."""
        if kind is Kind.TRAINING:
            return self.groups_per_step if step < self.steps else 0
        version, held_out = self.version_for(step), self.evaluation
        # The first `lag + 1` steps all sample from version 0.
        is_repeat = step > 0 and version == 0
        if not held_out or is_repeat or not held_out.first_version <= version <= self.steps:
            return 0
        return held_out.groups if version % held_out.every == 0 or version == self.steps else 0

    def size(self, step: int) -> int:
        return sum(self.count(step, kind) for kind in Kind)


@dataclass(slots=True)
class Rank:
    index: int
    role: Role
    has_worked: bool = False
    version: int = 0
    generating: int = 0
    """Groups in its batch."""
    training: int = 0
    """Training units that it has been sent and has not finished."""
    free_since: float = 0.0

    @property
    def is_free(self) -> bool:
        return not (self.generating or self.training)


class State:
    def __init__(self, plan: Plan, roles: list[Role]) -> None:
        self.plan, self.rates = plan, Rates(plan.workers, plan.groups_per_step)
        self.now = 0.0
        self.step = plan.first_step
        """The step being trained."""
        self.updates = self.version = plan.first_step
        """The updates that have been ordered, and the newest version that they publish."""
        self.ranks = [Rank(index, role) for index, role in enumerate(roles)]
        self.members = Counter(roles)
        self.free = {
            role: OrderedDict((rank.index, rank) for rank in self.ranks if rank.role is role)
            for role in Role
        }
        """Ranks without work, by role, the longest idle first."""
        self.waiting: deque[GroupId] = deque()
        """Groups whose version exists and that no rank has taken, oldest first."""
        self.paused: set[GroupId] = set()
        """Groups between two turns, whether they wait for tools or for a rank."""
        self.generated: Counter[int] = Counter()
        """Groups whose samples have all ended, by step."""
        self.ready: defaultdict[int, deque[Scored]] = defaultdict(deque)
        """Scored groups that no trainer has taken, by step."""
        self.trainers: set[int] = set()
        """Ranks that have been given training work in this step."""
        self.team_size = plan.workers
        """This step's trainers, where they move in lockstep."""

    @property
    def step_is_waiting(self) -> bool:
        """Whether the step being trained still has groups that no rank has taken."""
        return bool(self.waiting) and self.waiting[0].step == self.step

    @property
    def step_is_generated(self) -> bool:
        return self.generated[self.step] == self.plan.size(self.step)

    def backlog(self, role: Role) -> int:
        """Groups that a rank in this role could start now."""
        return len(self.waiting if role is Role.ROLLOUT else self.ready[self.step])

    def longest_idle(self, role: Role) -> Rank | None:
        return next(iter(self.free[role].values()), None)
