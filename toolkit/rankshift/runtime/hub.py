"""The coordinator's thread on rank 0. It also keeps the trajectory buffer."""

import threading
from collections import Counter

from rankshift.config import Config
from rankshift.runtime.failure import Failures, Watchdog
from rankshift.runtime.mail import Delivery, HubMail, Order, StepReport
from rankshift.runtime.recorder import Recorder
from rankshift.runtime.world import World
from rankshift.schedule.coordinator import Coordinator, Orders
from rankshift.schedule.messages import Train
from rankshift.schedule.policies import make_policy
from rankshift.schedule.state import Plan
from rankshift.storage.trajectories import TrajectoryBuffer


class Hub(threading.Thread):
    def __init__(
        self, config: Config, world: World, first_step: int, failures: Failures, watchdog: Watchdog
    ) -> None:
        super().__init__(daemon=True)
        self._plan = Plan(
            workers=world.size,
            steps=config.steps,
            groups_per_step=config.rollout.prompts_per_step,
            lag=config.rollout.lag,
            max_groups=config.rollout.max_groups,
            micro_batch_tokens=config.train.micro_batch_tokens,
            fixed_unit=config.rollout.fixed_unit if config.reproducible else None,
            first_step=first_step,
        )
        self._coordinator = Coordinator(self._plan, make_policy(config.ranks))
        self._mail, self._failures, self._watchdog = HubMail(world.comm), failures, watchdog
        self._buffer = TrajectoryBuffer()
        self._timeouts: Counter[int] = Counter()
        self.recorder = Recorder(config, first_step, failures)

    def run(self) -> None:
        with self._failures.end_the_job():
            self._send(self._coordinator.start())
            # Steps can be reported by different ranks, and so out of order.
            reports: dict[int, StepReport] = {}
            for step in range(self._plan.first_step, self._plan.steps):
                while step not in reports:
                    self._handle_one(reports)
                metrics = reports.pop(step).metrics | {"reward_timeouts": self._timeouts.pop(step)}
                self.recorder.record(step, self._buffer.pop(step), metrics)
            self._mail.flush()

    def _handle_one(self, reports: dict[int, StepReport]) -> None:
        report = self._mail.receive()
        self._watchdog.reset()
        match report:
            case StepReport(step):
                reports[step] = report
            case Delivery(event, segment, timeouts):
                self._buffer.put(*event.group, segment)
                self._timeouts[event.group.step] += timeouts
                self._send(self._coordinator.handle(event))
            case _:
                self._send(self._coordinator.handle(report))

    def _send(self, orders: Orders) -> None:
        for rank, command in orders:
            needed = command.groups if isinstance(command, Train) else ()
            self._mail.send(rank, Order(command, tuple(self._buffer.get(*g) for g in needed)))
