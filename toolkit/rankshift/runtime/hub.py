"""The coordinator's thread on rank 0. It also keeps the trajectory buffer."""

import threading
import time
from collections import defaultdict

from rankshift.config import Config
from rankshift.runtime.failure import Failures, Watchdog
from rankshift.runtime.mail import Delivery, HubMail, Interrupted, Left, Order, Report, StepReport
from rankshift.runtime.recorder import Recorder, StepRecord
from rankshift.runtime.world import World
from rankshift.schedule.choice import make_policy
from rankshift.schedule.coordinator import Orders
from rankshift.schedule.lockstep import make_coordinator
from rankshift.schedule.messages import Generate, Stop, Train
from rankshift.schedule.state import Plan
from rankshift.storage.trajectories import TrajectoryBuffer


class Hub(threading.Thread):
    def __init__(
        self, config: Config, plan: Plan, world: World, failures: Failures, watchdog: Watchdog
    ) -> None:
        super().__init__(daemon=True)
        self._plan, self._coordinator = plan, make_coordinator(plan, make_policy(config.ranks))
        self._mail, self._failures, self._watchdog = HubMail(world.comm), failures, watchdog
        self._buffer = TrajectoryBuffer()
        self._records: defaultdict[int, StepRecord] = defaultdict(StepRecord)
        self._ranks_left, self._is_stopping = 0, False
        self._origin = time.perf_counter()
        self.recorder = Recorder(config, plan.first_step, failures)

    def run(self) -> None:
        with self._failures.end_the_job():
            self._send(self._coordinator.start())
            step = self._plan.first_step
            while self._ranks_left < self._plan.workers:
                self._handle(self._mail.receive(self._is_tick_due))
                # Steps can be reported by different ranks, and so out of order.
                while self._records[step].metrics:
                    self.recorder.record(step, self._buffer.pop(step), self._records.pop(step))
                    step += 1
            self._mail.flush()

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
                self._send([(rank, Stop()) for rank in range(self._plan.workers)])
            case Delivery(event, segment, timeouts, score_seconds):
                self._buffer.put(*event.group, segment)
                self._records[event.group.step].timeouts += timeouts
                self._records[event.group.step].score_seconds[event.group.position] = score_seconds
                self._send(self._coordinator.handle(event, self._now()))
            case _:
                self._send(self._coordinator.handle(report, self._now()))

    def _send(self, orders: Orders) -> None:
        state = self._coordinator.state
        for rank, command in orders:
            self._is_stopping |= isinstance(command, Stop)
            needed = command.groups if isinstance(command, Train) else ()
            self._mail.send(rank, Order(command, tuple(self._buffer.get(*g) for g in needed)))
            if isinstance(command, Generate | Train) and command.reason:
                move = {"rank": rank, "to": state.ranks[rank].role, "reason": command.reason}
                self._records[state.step].moves.append(move)
