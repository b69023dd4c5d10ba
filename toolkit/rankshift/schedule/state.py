"""What the coordinator knows. It alone writes here; policies read."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from rankshift.schedule.messages import GroupId, Role, Scored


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

    def version_for(self, step: int) -> int:
        return max(0, step - self.lag)


@dataclass
class Rank:
    index: int
    role: Role | None = None
    version: int = 0
    generating: int = 0
    """Groups in its batch."""
    training: int = 0
    """Training units that it has been sent and has not finished."""

    @property
    def is_free(self) -> bool:
        return not (self.generating or self.training)


@dataclass
class Average:
    """Seconds for each unit of something, weighted toward the latest measurements."""

    seconds: float = 0.0
    units: float = 0.0

    def add(self, seconds: float, units: float = 1.0) -> None:
        self.seconds = 0.9 * self.seconds + seconds
        self.units = 0.9 * self.units + units

    @property
    def value(self) -> float:
        return self.seconds / self.units if self.units else 0.0


@dataclass
class State:
    plan: Plan
    step: int
    """The step being trained, which is also the newest version."""
    ranks: list[Rank]
    waiting: deque[GroupId] = field(default_factory=deque)
    """Groups whose version exists and that no rank has taken, oldest first."""
    generated: Counter[int] = field(default_factory=Counter)
    """Groups whose samples have all ended, by step."""
    ready: defaultdict[int, deque[Scored]] = field(default_factory=lambda: defaultdict(deque))
    """Scored groups that no trainer has taken, by step."""
    trainers: set[int] = field(default_factory=set)
    """Ranks that have been given training work in this step."""
    busy: Counter[Role] = field(default_factory=Counter)
    """How many ranks have work in hand, by role."""
    seconds_per_group: dict[Role, Average] = field(
        default_factory=lambda: {role: Average() for role in Role}
    )
    switch_seconds: Average = field(default_factory=Average)

    @property
    def step_is_waiting(self) -> bool:
        """Whether the step being trained still has groups that no rank has taken."""
        return bool(self.waiting) and self.waiting[0].step == self.step

    def backlog(self, role: Role) -> int:
        """Groups that a rank in this role could start now."""
        return len(self.waiting if role is Role.ROLLOUT else self.ready[self.step])
