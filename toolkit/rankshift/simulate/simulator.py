"""Runs the real coordinator on a virtual clock, with ranks that only take time."""

import heapq
import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rankshift.schedule import messages
from rankshift.schedule.coordinator import Coordinator, Orders
from rankshift.schedule.messages import BatchId, Event, Generate, GroupId, Part, Role, Train
from rankshift.schedule.policies import Policy
from rankshift.simulate import passes
from rankshift.simulate.batch import Batch, Row
from rankshift.simulate.scenario import GroupShape, Scenario, Steps


@dataclass(frozen=True)
class Outcome:
    wall_seconds: float
    busy_fraction: float
    resizes: int
    waiting_share: float
    """The share of the trainers' time in rounds in which they wait for others of their cell."""


class Progress(NamedTuple):
    """A run's totals at the end of a step."""

    wall_s: float = 0.0
    training_s: float = 0.0
    """From each step's first command to train, to the end of its last update."""
    generated_tokens: int = 0
    """With those of later steps."""
    trained_tokens: int = 0
    busy_s: float = 0.0
    generating_s: float = 0.0
    """Summed over the engines, as is the last."""


@dataclass
class _Engine:
    index: int
    batch: Batch
    role: Role | None = None
    free_at: float = 0.0
    """When its queue of commands ends, and decoding can go on. Its batch stands as of then."""
    speed: float = 1.0
    reported_at: float = 0.0
    revision: int = 0
    rows: Counter[GroupId] = field(default_factory=Counter)
    """The rows in its batch, by group."""
    left: list[Row] = field(default_factory=list)
    """Rows whose turn has ended since its last report."""
    has_news: bool = False
    """Whether one of those was its group's last, or waits for a tool."""


def _parts(rows: Iterable[Row]) -> tuple[Part, ...]:
    numbers = defaultdict(list)
    for row in rows:
        numbers[row.group].append(row.number)
    return tuple(Part(group, tuple(each)) for group, each in numbers.items())


class Simulation:
    """One simulated run.

    An update holds every rank for the same time, so it is counted beside the clock.
    """

    def __init__(self, scenario: Scenario, steps: Steps, workers: int, policy: Policy) -> None:
        plan = scenario.plan(workers)
        self.coordinator = Coordinator(plan, policy)
        self._cells = plan.cells
        self._scenario = scenario
        self._costs = scenario.costs
        self._steps = steps
        cache = scenario.cache_tokens or math.inf
        engines = range(plan.cells.engines)
        self._engines = [_Engine(index, Batch(self._costs, cache)) for index in engines]
        self._agenda: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        """A heap of what is yet to happen: its time, a tie-breaker, an action and its arguments."""
        self._order = itertools.count()
        self._rng = random.Random(0)
        # Luck belongs to a group and not to a moment, so that every policy meets the same.
        self._luck = {role: self._draw_luck() for role in Role}
        self._tokens: dict[tuple[GroupId, int], int] = {}
        """The tokens that each sample has generated, while it is between two ranks."""
        self._ended: Counter[GroupId] = Counter()
        self._batches: dict[GroupId, list[passes.MicroBatch]] = {}
        """The micro-batches of each scored group, until its step is closed."""
        self._now = 0.0
        self._busy_s = 0.0
        """Summed over the engines, as are the next three."""
        self._generating_s = 0.0
        self._in_rounds_s = 0.0
        self._waiting_s = 0.0
        self._updating_s = 0.0
        self._tick_at = math.inf
        self._resizes = 0
        self.progress = [Progress()]
        """At the start, and after each step."""
        self._training_began_s = math.inf

    @property
    def _wall_s(self) -> float:
        return self._now + self._updating_s

    def run(self) -> Outcome:
        self._obey(self.coordinator.start())
        while self.coordinator.state.step < self.coordinator.plan.steps:
            self._now, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)
        wall_s = self._wall_s
        busy_s = self._busy_s / self._cells.engines + self._updating_s
        resizes = self._resizes * self._cells.tensor_parallel
        waiting_share = self._waiting_s / self._in_rounds_s if self._in_rounds_s else 0.0
        return Outcome(wall_s, busy_s / wall_s, resizes, waiting_share)

    def _at(self, time: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._agenda, (time, next(self._order), action, arguments))

    def _tell(self, event: Event) -> None:
        self._obey(self.coordinator.handle(event, self._now))

    def _obey(self, orders: Orders) -> None:
        if self._now >= self._tick_at:
            self._tick_at = math.inf
        if self.coordinator.wake_at < self._tick_at:
            self._tick_at = self.coordinator.wake_at
            self._at(self._tick_at, self._tell, messages.Tick())
        for index, command in orders:
            if isinstance(command, Generate):
                self._generate(self._engines[index], command.parts)
            elif isinstance(command, Train) and self._leads_cell(index):
                self._train(self._engines[index : index + self._cells.engines_per_cell], command)
            elif isinstance(command, messages.Update) and index == 0:
                trainers = len(command.trainers) * self._cells.tensor_parallel
                self._updating_s += self._scenario.update_s(self._cells.ranks, trainers)
            elif isinstance(command, messages.Read):
                for group in command.groups:
                    self._score(group, self._now)
            elif isinstance(command, messages.Close):
                self._close(command)

    def _close(self, command: messages.Close) -> None:
        for group in command.groups:
            del self._batches[group]
        last = self.progress[-1]
        tokens = sum(sum(self._shape(group).lengths) for group in command.groups)
        now = Progress(
            wall_s=self._wall_s,
            training_s=last.training_s + max(0.0, self._wall_s - self._training_began_s),
            generated_tokens=sum(engine.batch.generated for engine in self._engines),
            trained_tokens=last.trained_tokens + tokens,
            busy_s=self._busy_s,
            generating_s=self._generating_s,
        )
        self.progress.append(now)
        self._training_began_s = math.inf

    def _leads_cell(self, engine: int) -> bool:
        rank = engine * self._cells.tensor_parallel
        return rank == self._cells.around(rank).start

    def _draw_luck(self) -> list[list[float]]:
        """A factor on each group's time, by its step and its position."""
        luck = []
        for groups in self._steps:
            luck.append([self._jitter() for _ in groups])
        return luck

    def _jitter(self) -> float:
        sigma = self._costs.jitter
        return self._rng.lognormvariate(-(sigma**2) / 2, sigma) if sigma else 1.0

    def _shape(self, group: GroupId) -> GroupShape:
        return self._steps[group.step][group.position]

    def _become(self, engine: _Engine, role: Role) -> None:
        engine.free_at = max(engine.free_at, self._now + self._costs.message)
        if engine.role and engine.role is not role:
            seconds = self._costs.switch * self._jitter()
            engine.free_at += seconds
            self._resizes += 1
            self._at(engine.free_at, self._tell, messages.Switched(engine.index, seconds))
        engine.role = role

    def _train(self, cell: list[_Engine], command: Train) -> None:
        """Begin when the cell's last engine is ready, and end with its slowest rank."""
        self._training_began_s = min(self._training_began_s, self._wall_s)
        for engine in cell:
            if engine.batch:
                self._catch_up(engine)
                engine.revision += 1
                self._report(engine, engine.batch.preempt())
            self._become(engine, Role.TRAINING)
        time = passes.time_rounds(command.rounds, self._batch_s, self._cells, self._costs)
        end = max(engine.free_at for engine in cell) + time.seconds
        for engine in cell:
            self._in_rounds_s += end - engine.free_at
            self._waiting_s += max(0.0, end - engine.free_at - time.working_s)
            self._busy_s += time.working_s
            engine.free_at = end
        self._at(end, self._tell, messages.Trained(cell[0].index, time.seconds))

    def _batch_s(self, batch: BatchId) -> float:
        group = batch.group
        luck = self._luck[Role.TRAINING][group.step][group.position]
        return luck * self._batches[group][batch.number].seconds

    def _generate(self, engine: _Engine, parts: tuple[Part, ...]) -> None:
        if engine.batch:
            self._catch_up(engine)
        else:
            self._become(engine, Role.ROLLOUT)
            groups = (part.group for part in parts)
            longest = max(groups, key=lambda group: max(self._shape(group).lengths))
            engine.speed = self._luck[Role.ROLLOUT][longest.step][longest.position]
            engine.reported_at = engine.free_at
        for group, numbers in parts:
            shape = self._shape(group)
            prompt = shape.prompt_tokens
            unread_prompt = prompt
            for number in numbers:
                generated = self._tokens.pop((group, number), 0)
                if generated:
                    to_read = prompt + generated
                else:
                    # New samples share one reading of their prompt.
                    to_read = unread_prompt
                    unread_prompt = 0
                end = prompt + shape.end(number, generated)
                engine.batch.waiting.append(Row(group, number, prompt + generated, end, to_read))
            engine.rows[group] += len(numbers)
        self._plan_next_change(engine)

    def _catch_up(self, engine: _Engine) -> None:
        """Decode up to the first moment from now on at which the engine looks at its mail."""
        if self._now > engine.free_at:
            self._decode(engine, engine.batch.steps_in((self._now - engine.free_at) / engine.speed))

    def _decode(self, engine: _Engine, steps: int) -> None:
        engine.free_at += engine.speed * engine.batch.seconds_for(steps)
        for row in engine.batch.decode(steps):
            engine.left.append(row)
            engine.rows[row.group] -= 1
            if not (engine.rows[row.group] and self._is_last_turn(row)):
                engine.has_news = True

    def _plan_next_change(self, engine: _Engine) -> None:
        engine.revision += 1
        engine.free_at += engine.speed * engine.batch.admit()
        steps = engine.batch.steps_to_next_change()
        end = max(self._now, engine.free_at + engine.speed * engine.batch.seconds_for(steps))
        self._at(end, self._change, engine, steps, engine.revision)

    def _change(self, engine: _Engine, steps: int, revision: int) -> None:
        if revision != engine.revision:
            return
        self._decode(engine, steps)
        if engine.batch:
            self._plan_next_change(engine)
        # It reports when a real rank would: see worker/generation.py.
        if engine.has_news or 4 * len(engine.left) >= self._scenario.rollout.max_sequences:
            self._report(engine, [])

    def _is_last_turn(self, row: Row) -> bool:
        shape = self._shape(row.group)
        return row.tokens == shape.prompt_tokens + shape.lengths[row.number]

    def _report(self, engine: _Engine, preempted: list[Row]) -> None:
        """Tell the coordinator of the rows that have left an engine's batch."""
        ended = []
        paused = []
        for row in engine.left:
            if self._is_last_turn(row):
                ended.append(row)
            else:
                paused.append(row)
        for row in paused + preempted:
            self._tokens[row.group, row.number] = row.tokens - self._shape(row.group).prompt_tokens
        engine.rows -= Counter(row.group for row in preempted)
        at = max(self._now, engine.free_at) if preempted else self._now
        seconds = max(0, at - engine.reported_at)
        engine.reported_at = at
        engine.left = []
        engine.has_news = False
        self._busy_s += seconds
        self._generating_s += seconds
        reread_s = engine.batch.tokens * self._costs.prompt_token
        generated = messages.Generated(
            engine.index, seconds, _parts(ended), _parts(paused), _parts(preempted), reread_s
        )
        self._at(at, self._tell, generated)
        for row in paused:
            resumed = messages.Resumed(Part(row.group, (row.number,)))
            self._at(at + self._shape(row.group).tool_seconds, self._tell, resumed)
        for row in ended:
            self._ended[row.group] += 1
            if self._ended[row.group] == len(self._shape(row.group).lengths):
                del self._ended[row.group]
                self._score(row.group, at)

    def _score(self, group: GroupId, ended_at: float) -> None:
        shape = self._shape(group)
        self._batches[group] = passes.cut(shape, self._scenario)
        sizes = tuple(batch.size for batch in self._batches[group])
        scored = messages.Scored(group, divisor=sum(shape.lengths), batches=sizes)
        self._at(ended_at + shape.score_seconds, self._tell, scored)
