"""What the coordinator knows. It alone writes here; policies read."""

from collections import Counter, OrderedDict, deque
from dataclasses import dataclass
from typing import NamedTuple

from rankshift.schedule.messages import GroupId, Kind, Part, Role, Scored
from rankshift.schedule.rates import Rates


class Sizes(NamedTuple):
    """The sizes of a step's training groups, or of a held-out set."""

    groups: int
    max_groups: int
    """How many one rank decodes at once or, in a reproducible run, always together."""
    samples: int


@dataclass(frozen=True)
class Evaluation:
    """Held-out groups. They belong to a step that samples from the version in question."""

    sets: tuple[Sizes, ...]
    every: int
    first_version: int = 0
    """The first version to evaluate. An earlier attempt has evaluated those before it."""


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
    """Set where samples must be the same bits: the groups that are always decoded together."""
    first_step: int = 0
    smallest_team: int | None = None
    """Set where trainers move in lockstep: the fewest that can hold the model between them."""
    evaluation: Evaluation | None = None
    samples: int = 1
    """The samples in a group."""
    max_age: int | None = None
    """Set in `first_done` order: how many versions old a sample may be when it is trained."""
    passed_over: tuple[int, ...] = ()
    """Places in the data that an earlier attempt has not trained, although it has later ones."""
    preempts: bool = False
    """Whether a rank may be taken for training while it generates."""
    trains_singly: bool = False
    """Whether a training unit is always one group, as the same bits need."""
    parts: int = 1
    epochs: int = 1
    """A step makes an update for each of its parts, in each epoch."""
    needs_whole_step: bool = False
    """Whether no group can be trained before all of its step are scored."""
    max_redraws: int = 0
    oldest_version: int = 0
    """The first version that exists. A run that branches from another has no earlier one."""
    cell: int = 1
    """The ranks behind each of the `workers`. They generate as one, and train a unit's groups."""

    @property
    def ranks(self) -> int:
        return self.workers * self.cell

    @property
    def updates_per_step(self) -> int:
        return self.parts * self.epochs

    @property
    def is_first_done(self) -> bool:
        return self.max_age is not None

    @property
    def version_lag(self) -> int:
        return 0 if self.is_first_done else self.lag

    def version_for(self, step: int) -> int | None:
        """The version that must sample a step's groups, or None for whichever is the newest."""
        return None if self.is_first_done else max(self.oldest_version, step - self.lag)

    @property
    def end(self) -> int:
        """The last versions are evaluated in steps from `steps` to here, which make no update."""
        return self.steps + self.version_lag + 1 if self.evaluation else self.steps

    def sizes(self, group: GroupId) -> Sizes:
        if self.evaluation and group.kind is Kind.EVALUATION:
            return self.evaluation.sets[group.source]
        return Sizes(self.groups_per_step, self.fixed_unit or self.max_groups, self.samples)

    def count(self, step: int, kind: Kind) -> int:
        """How many groups of this kind a step has."""
        if kind is Kind.TRAINING:
            return self.groups_per_step if step < self.steps else 0
        held_out = self.evaluation
        if not held_out:
            return 0
        version = max(0, step - self.version_lag)
        # The first `lag + 1` steps all sample from version 0.
        is_repeat = step > 0 and version == 0
        if is_repeat or not held_out.first_version <= version <= self.steps:
            return 0
        is_due = version % held_out.every == 0 or version == self.steps
        return sum(sizes.groups for sizes in held_out.sets) if is_due else 0

    def size(self, step: int) -> int:
        return sum(self.count(step, kind) for kind in Kind)


@dataclass(slots=True)
class Rank:
    index: int
    role: Role
    has_worked: bool = False
    version: int | None = None
    """The version that the rank's samples need, in fixed order."""
    generating: int = 0
    """Samples that the rank has been sent, and has not reported."""
    reread_s: float = 0.0
    training: int = 0
    """Training units that the rank has been sent and has not finished."""
    free_since: float = 0.0

    @property
    def is_free(self) -> bool:
        return not (self.generating or self.training)


class State:
    def __init__(self, plan: Plan, roles: list[Role]) -> None:
        self.plan = plan
        self.rates = Rates(plan.workers, plan.groups_per_step, plan.samples, plan.epochs, plan.lag)
        self.now = 0.0
        self.step = plan.first_step
        """The step being trained."""
        self.updates = plan.first_step * plan.updates_per_step
        """How many updates have been ordered."""
        self.version = plan.first_step
        """The newest version that those updates publish."""
        self.ranks = [Rank(index, role) for index, role in enumerate(roles)]
        self.members = Counter(roles)
        self.free = {
            role: OrderedDict((rank.index, rank) for rank in self.ranks if rank.role is role)
            for role in Role
        }
        """Ranks without work, by role, the longest idle first."""
        self.waiting: deque[Part] = deque()
        """Samples whose version exists and that no rank has taken, oldest first."""
        self.unfinished: dict[GroupId, int] = {}
        """For each group that has begun, its samples that have not ended."""
        self.generated: Counter[int] = Counter()
        """By step, the groups that it will train or evaluate and that need no sampler any more."""
        self.ready: deque[Scored] = deque()
        """The groups of the coming update that are scored, and that no trainer has taken."""
        self.untaken_tokens = 0.0
        """The tokens to train in all scored groups that no trainer has taken."""
        self.trainers: set[int] = set()
        """Ranks that have been given training work in this step."""
        self.team_size = plan.workers
        """This step's trainers, where they move in lockstep."""
        self.is_crowded = False
        """Whether samples take turns at a server, so that a later step's can hold up this one."""

    @property
    def step_is_waiting(self) -> bool:
        """Whether samples that no rank has taken could belong to this step, or hold it up."""
        if self.plan.is_first_done or self.is_crowded:
            return bool(self.waiting) and not self.step_is_generated
        return bool(self.waiting) and self.waiting[0].group.step == self.step

    @property
    def step_is_generated(self) -> bool:
        return self.generated[self.step] == self.plan.size(self.step)

    def backlog(self, role: Role) -> int:
        """Groups, or parts of groups, that a rank in this role could start now."""
        return len(self.waiting if role is Role.ROLLOUT else self.ready)

    def longest_idle(self, role: Role) -> Rank | None:
        return next(iter(self.free[role].values()), None)

    def can_take(self, rank: Rank, role: Role) -> bool:
        """Whether a rank may be recruited for this role now."""
        may_leave = self.plan.preempts and role is Role.TRAINING and rank.role is Role.ROLLOUT
        return rank.is_free or may_leave

    def lightest_sampler(self) -> Rank | None:
        """The sampler that costs the least to preempt, or None where none may be preempted."""
        if not self.plan.preempts:
            return None
        samplers = (rank for rank in self.ranks if rank.role is Role.ROLLOUT)
        return min(samplers, key=lambda rank: (rank.reread_s, rank.generating), default=None)
