"""The coordinator's thread on rank 0. It also keeps the trajectory buffer."""

import math
import threading
import time
from collections import defaultdict, deque
from dataclasses import replace

from rankshift.comm import mail
from rankshift.comm.cell import for_ranks
from rankshift.comm.failure import Failures
from rankshift.comm.mail import HubMail, Order, Report
from rankshift.config import Config
from rankshift.episodes.group_state import Episode
from rankshift.episodes.replay import Replay
from rankshift.hub.metrics import GroupFacts
from rankshift.hub.recorder import Recorder, StepRecord
from rankshift.hub.start import Start
from rankshift.hub.tasks import Feed
from rankshift.schedule.coordinator import Orders
from rankshift.schedule.lockstep import make_coordinator
from rankshift.schedule.messages import (
    Close,
    Command,
    Event,
    Generate,
    GroupId,
    Judge,
    Rewarded,
    Stop,
    Train,
)
from rankshift.schedule.plans import plan_for
from rankshift.schedule.state import Evaluation, Plan, Sizes
from rankshift.storage.checkpoints import Position
from rankshift.storage.run_folder import RunFolder
from rankshift.usercode.policy import make_policy
from rankshift.worker.watchdog import Watchdog


def make_plan(config: Config, start: Start, position: Position, workers: int) -> Plan:
    rollout, evaluation, sets = config.rollout, None, []
    plan = plan_for(rollout, config.train, config.reproducible, workers, config.steps)
    if held_out := start.inputs.eval_data:
        sequences = plan.fixed_unit * plan.samples if plan.fixed_unit else rollout.max_sequences
        for data, view in zip(held_out, config.eval_sets.values(), strict=True):
            samples = view.eval.samples_per_prompt
            sets.append(Sizes(len(data), max(1, sequences // samples), samples))
        done = (line["step"] for line in RunFolder(config.output).read_evaluations())
        first = max(max(done, default=-1) + 1, position.oldest_version)
        evaluation = Evaluation(tuple(sets), config.eval.every, first)
    team = start.smallest_team and math.ceil(start.smallest_team / plan.cell)
    plan = replace(plan, smallest_team=team, evaluation=evaluation)
    step, passed_over, oldest = position
    return replace(plan, first_step=step, passed_over=passed_over, oldest_version=oldest)


class Hub(threading.Thread):
    def __init__(
        self,
        config: Config,
        start: Start,
        plan: Plan,
        post: HubMail,
        failures: Failures,
        watchdog: Watchdog,
    ) -> None:
        """Build it after the run folder has been rewound to the plan's first step."""
        super().__init__(daemon=True)
        inputs, self._plan = start.inputs, plan
        self._coordinator = make_coordinator(
            plan, make_policy(config.ranks, inputs.code, plan.cell)
        )
        self._mail, self._failures, self._watchdog = post, failures, watchdog
        offset = start.origin.data_offset
        self._feed = Feed(config, inputs, offset) if inputs.data else Replay(config, inputs.code)
        self._replayed: deque[tuple[int, Report]] = deque()
        self._buffer: dict[GroupId, tuple[bytes, GroupFacts]] = {}
        self._records: defaultdict[int, StepRecord] = defaultdict(StepRecord)
        self._cases: dict[GroupId, mail.Case] = {}
        self._has_homes = config.has_environments
        self._ranks_left, self._is_stopping = 0, False
        rows = len(inputs.data) if inputs.data else None
        self.recorder = Recorder(config, plan, rows, failures.end_the_job, offset)

    def run(self) -> None:
        with self._failures.end_the_job():
            self._origin, step = time.perf_counter(), self._plan.first_step
            self.recorder.start()
            self._send(self._coordinator.start())
            while self._ranks_left < self._plan.ranks:
                # Steps can be reported by different ranks, and so out of order.
                step = self._record_from(step)
                replayed = self._replayed and self._replayed.popleft()
                self._handle(*replayed or self._mail.receive(self._is_tick_due))
            self._mail.flush()
            self.recorder.wait_for(self._record_from(step))
            self.recorder.trackers.close()

    def _record_from(self, step: int) -> int:
        """Returns the first step that is not whole."""
        while self._records[step].groups is not None and (
            len(self._records[step].updates) == self._plan.updates_per_step
            or step >= self._plan.steps
        ):
            self.recorder.record(step, self._records.pop(step))
            step += 1
        return step

    def _now(self) -> float:
        return time.perf_counter() - self._origin

    def _is_tick_due(self) -> bool:
        return not self._is_stopping and self._now() >= self._coordinator.wake_at

    def _handle(self, sender: int, report: Report) -> None:
        self._watchdog.reset()
        match report:
            case mail.UpdateReport(step, metrics):
                self._records[step].updates.append(metrics)
            case mail.Left():
                self._ranks_left += 1
            case _ if self._is_stopping:
                pass
            case mail.Interrupted():
                # Every update that has been ordered comes before this, on every rank.
                self._send([(rank, Stop(is_early=True)) for rank in range(self._plan.workers)])
            case mail.Case(name):
                self._cases[name] = report
                self._tell(Rewarded(name))
            case mail.Parcel(event, episodes, for_home):
                for episode in for_home:
                    self._mail.send_home(episode.home or 0, episode)
                assert isinstance(self._feed, Feed)
                if whole := tuple(filter(None, map(self._feed.put_back, episodes))):
                    self._mail.send(sender, Order(mail.Score(), whole))
                self._tell(event)
            case mail.Delivery(event, segment, facts):
                self._buffer[event.group] = segment, facts
                self._tell(event)
            case _:
                self._tell(report)

    def _tell(self, event: Event) -> None:
        self._send(self._coordinator.handle(event, self._now()))

    def _cargo(self, command: Command) -> tuple[bytes | Episode | mail.Case, ...]:
        match command:
            case Generate(parts, version) if isinstance(self._feed, Feed):
                return tuple(self._feed.take(part, version) for part in parts)
            case Judge(group):
                return (self._cases.pop(group),)
            case Train(groups):
                return tuple(self._buffer[group][0] for group in groups)
        return ()

    def _send(self, orders: Orders) -> None:
        state, cell = self._coordinator.state, self._plan.cell
        for rank, command in orders:
            self._is_stopping |= isinstance(command, Stop)
            if isinstance(command, Stop) and self._has_homes:
                self._mail.send_home(rank, None)
            if isinstance(command, Close):
                self._records[command.step].groups = {
                    g: self._buffer.pop(g) for g in command.groups
                }
                self._records[command.step].dropped = {
                    g: self._buffer.pop(g) for g in command.dropped
                }
            elif isinstance(command, Generate) and isinstance(self._feed, Replay):
                self._replayed += ((rank, report) for report in self._feed.answer(rank, command))
            else:
                self._mail.send(rank, Order(for_ranks(command, cell), self._cargo(command)))
            is_real = isinstance(self._feed, Feed)
            if isinstance(command, Generate | Train) and command.reason and is_real:
                move = {"rank": rank * cell, "to": state.ranks[rank].role, "reason": command.reason}
                self._records[state.step].moves.append(move)
