"""The coordinator's thread on rank 0. It also keeps the trajectory buffer."""

import threading
import time
from collections import defaultdict

from rankshift.config import Config
from rankshift.record.recorder import Recorder, StepRecord
from rankshift.rollout.episode import Episode
from rankshift.runtime.failure import Failures, Watchdog
from rankshift.runtime.feed import Feed
from rankshift.runtime.mail import Delivery, HubMail, Interrupted, Left, Order, Report, StepReport
from rankshift.runtime.start import Start
from rankshift.runtime.world import World
from rankshift.schedule.coordinator import Orders
from rankshift.schedule.lockstep import make_coordinator
from rankshift.schedule.messages import Command, Generate, Resumed, Stop, Train
from rankshift.schedule.state import Evaluation, Plan
from rankshift.storage.run_folder import RunFolder
from rankshift.usercode.policy import make_policy


def _plan(config: Config, start: Start, first_step: int, workers: int) -> Plan:
    rollout, evaluation = config.rollout, None
    unit = rollout.fixed_unit if config.reproducible else None
    if held_out := start.inputs.eval_data:
        sequences = unit * rollout.samples_per_prompt if unit else rollout.max_sequences
        most = max(1, sequences // config.eval.samples_per_prompt)
        last = max(
            (line["step"] for line in RunFolder(config.output).read_evaluations()), default=-1
        )
        evaluation = Evaluation(len(held_out), config.eval.every, most, last + 1)
    sizes = workers, config.steps, rollout.prompts_per_step, rollout.lag, rollout.max_groups
    tokens = config.train.micro_batch_tokens
    return Plan(*sizes, tokens, unit, first_step, start.smallest_team, evaluation)


class Hub(threading.Thread):
    def __init__(
        self,
        config: Config,
        start: Start,
        first_step: int,
        world: World,
        failures: Failures,
        watchdog: Watchdog,
    ) -> None:
        """Build it after the run folder has been rewound to `first_step`."""
        super().__init__(daemon=True)
        inputs, self._plan = start.inputs, _plan(config, start, first_step, world.size)
        self._coordinator = make_coordinator(self._plan, make_policy(config.ranks, inputs.code))
        self._mail, self._failures, self._watchdog = HubMail(world.comm), failures, watchdog
        self._feed = Feed(config, inputs)
        self._records: defaultdict[int, StepRecord] = defaultdict(StepRecord)
        self._ranks_left, self._is_stopping = 0, False
        self.recorder = Recorder(config, self._plan, len(inputs.data), failures.end_the_job)

    def run(self) -> None:
        with self._failures.end_the_job():
            self._origin, step = time.perf_counter(), self._plan.first_step
            self.recorder.start()
            self._send(self._coordinator.start())
            while self._ranks_left < self._plan.workers:
                self._handle(self._mail.receive(self._is_tick_due))
                # Steps can be reported by different ranks, and so out of order.
                while self._is_whole(step):
                    self.recorder.record(step, self._records.pop(step))
                    step += 1
            self._mail.flush()
            self.recorder.wait_for(step)
            self.recorder.trackers.close()

    def _is_whole(self, step: int) -> bool:
        record, plan = self._records[step], self._plan
        if step < plan.steps:
            return bool(record.metrics)
        return step < plan.end and len(record.groups) == plan.size(step)

    def _now(self) -> float:
        return time.perf_counter() - self._origin

    def _is_tick_due(self) -> bool:
        return not self._is_stopping and self._now() >= self._coordinator.wake_at

    def _handle(self, report: Report) -> None:
        self._watchdog.reset()
        match report:
            case StepReport(step, metrics):
                self._records[step].metrics = metrics
            case Left():
                self._ranks_left += 1
            case _ if self._is_stopping:
                pass
            case Interrupted():
                # Every update that has been ordered comes before this, on every rank.
                self._send([(rank, Stop(is_early=True)) for rank in range(self._plan.workers)])
            case Episode():
                self._feed.put_back(report)
                self._send(self._coordinator.handle(Resumed(report.group), self._now()))
            case Delivery(event, segment, facts):
                self._records[event.group.step].groups[event.group] = segment, facts
                self._send(self._coordinator.handle(event, self._now()))
            case _:
                self._send(self._coordinator.handle(report, self._now()))

    def _cargo(self, command: Command) -> tuple[bytes | Episode, ...]:
        match command:
            case Generate(groups, version):
                return tuple(self._feed.take(group, version) for group in groups)
            case Train(groups):
                return tuple(self._records[group.step].groups[group][0] for group in groups)
        return ()

    def _send(self, orders: Orders) -> None:
        state = self._coordinator.state
        for rank, command in orders:
            self._is_stopping |= isinstance(command, Stop)
            self._mail.send(rank, Order(command, self._cargo(command)))
            if isinstance(command, Generate | Train) and command.reason:
                move = {"rank": rank, "to": state.ranks[rank].role, "reason": command.reason}
                self._records[state.step].moves.append(move)
