"""What the coordinator knows. It alone writes here; policies read."""

from collections import Counter, OrderedDict, deque
from dataclasses import dataclass
from typing import NamedTuple

from rankshift.schedule.cells import Cells
from rankshift.schedule.messages import GroupId, Kind, Part, Role
from rankshift.schedule.rates import Rates


class Sizes(NamedTuple):
    """The sizes of a step's training groups, or of a held-out set."""

    groups: int
    max_groups: int
    """How many one engine decodes at once or, in a reproducible run, always together."""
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

    cells: Cells
    steps: int
    groups_per_step: int
    lag: int
    max_groups: int
    """Groups that one engine decodes at once."""
    micro_batch_tokens: int
    """The most tokens of a seat that several micro-batches share."""
    fixed_unit: int | None = None
    """Set where samples must be the same bits: the groups that are always decoded together."""
    first_step: int = 0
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
    """Whether each micro-batch has a pass of its own, as the same bits need."""
    parts: int = 1
    epochs: int = 1
    """A step makes an update for each of its parts, in each epoch."""
    needs_whole_step: bool = False
    """Whether no group can be trained before all of its step are scored."""
    max_redraws: int = 0
    oldest_version: int = 0
    """The first version that exists. A run that branches from another has no earlier one."""
    may_leave_in_mid_step: bool = True
    """Whether a cell that has trained towards an update may generate before that update."""
    is_supervised: bool = False
    """Whether groups are read from the data, `lag` steps ahead, and all cells only train."""

    @property
    def workers(self) -> int:
        """The number of whole cells, which are what a policy gives roles to."""
        return self.cells.count

    @property
    def updates_per_step(self) -> int:
        return self.parts * self.epochs

    @property
    def is_first_done(self) -> bool:
        return self.max_age is not None

    @property
    def version_lag(self) -> int:
        return 0 if self.is_first_done or self.is_supervised else self.lag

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
    """A cell, as a policy sees it. Without sharding and tensor parallelism that is one rank."""

    index: int
    role: Role
    has_worked: bool = False
    generating: int = 0
    """Samples that its engines have been sent, and have not reported."""
    reread_s: float = 0.0
    """How long another cell would take to read those samples."""
    training: int = 0
    """Rounds that it has been sent and has not finished."""
    free_since: float = 0.0

    @property
    def is_free(self) -> bool:
        return not (self.generating or self.training)


@dataclass(slots=True)
class Engine:
    index: int
    cell: Rank | None
    """None for an engine of spare ranks. It only generates, and no policy sees it."""
    version: int | None = None
    """The version that its samples need, in fixed order."""
    generating: int = 0
    reread_s: float = 0.0

    @property
    def role(self) -> Role:
        return self.cell.role if self.cell else Role.ROLLOUT

    @property
    def is_free(self) -> bool:
        return not (self.generating or (self.cell and self.cell.training))


class State:
    def __init__(self, plan: Plan, roles: list[Role]) -> None:
        self.plan = plan
        self.rates = Rates(plan.cells, plan.groups_per_step, plan.samples, plan.epochs, plan.lag)
        self.now = 0.0
        self.step = plan.first_step
        """The step being trained."""
        self.updates = plan.first_step * plan.updates_per_step
        """How many updates have been ordered."""
        self.version = plan.first_step
        """The newest version that those updates publish."""
        self.ranks = [Rank(index, role) for index, role in enumerate(roles)]
        self.engines = [Engine(index, None) for index in range(plan.cells.spare_engines)]
        for rank in self.ranks:
            self.engines += [Engine(index, rank) for index in plan.cells.engines_of(rank.index)]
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
        self.ready: dict[GroupId, int] = {}
        """For each scored group of the coming update, its micro-batches that no cell has taken."""
        self.untaken_tokens = 0.0
        """The cost, in tokens, of all scored micro-batches that no cell has taken."""
        self.trainers: set[int] = set()
        """The cells that have been given training work for the coming update."""
        self.recruiting = Role.ROLLOUT
        """The role that the policy is being asked to find a cell for."""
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

    def engines_of(self, rank: Rank) -> list[Engine]:
        return [self.engines[index] for index in self.plan.cells.engines_of(rank.index)]

    def longest_idle(self, role: Role) -> Rank | None:
        """The free rank of this role that has waited longest, of those that may be recruited."""
        ranks = self.free[role].values()
        return next((rank for rank in ranks if not self.is_barred(rank, self.recruiting)), None)

    def can_take(self, rank: Rank, role: Role) -> bool:
        """Whether a rank may be recruited for this role now."""
        may_leave = self.plan.preempts and role is Role.TRAINING and rank.role is Role.ROLLOUT
        return (rank.is_free or may_leave) and not self.is_barred(rank, role)

    def is_barred(self, rank: Rank, role: Role) -> bool:
        """Whether a cell must keep out of this role, because trainers may not leave in mid-step."""
        plan = self.plan
        if plan.may_leave_in_mid_step:
            return False
        if rank.index in self.trainers:
            return role is Role.ROLLOUT
        # Some engine must stay able to generate what the step still needs.
        is_last_sampler = len(self.trainers) == plan.workers - 1 and not plan.cells.spare_ranks
        return role is Role.TRAINING and is_last_sampler and not self.step_is_generated

    def lightest_sampler(self) -> Rank | None:
        """The sampler that costs the least to preempt, or None where none may be preempted."""
        if not self.plan.preempts:
            return None
        samplers = (rank for rank in self.ranks if rank.role is Role.ROLLOUT)
        allowed = (rank for rank in samplers if not self.is_barred(rank, Role.TRAINING))
        return min(allowed, key=lambda rank: (rank.reread_s, rank.generating), default=None)
