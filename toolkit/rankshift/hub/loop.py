"""The coordinator's thread on rank 0. It knows where every sample lies, and touches no token."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from rankshift.comm import messages
from rankshift.comm.cell import for_ranks
from rankshift.comm.failure import Failures
from rankshift.comm.mail import HubMail
from rankshift.comm.messages import Address, Message, Report, ScoredGroup, ToTrain
from rankshift.hub.recorder import Recorder, StepRecord
from rankshift.hub.tasks import Tasks
from rankshift.samples.task import Task
from rankshift.schedule.coordinator import Coordinator, Orders
from rankshift.schedule.messages import (
    Close,
    Command,
    Event,
    Generate,
    Generated,
    GroupId,
    Kind,
    Part,
    Read,
    Rewarded,
    Role,
    Score,
    Stop,
    Train,
)


class Hub(threading.Thread):
    def __init__(
        self,
        coordinator: Coordinator,
        training: Tasks,
        held_out: Sequence[Tasks],
        recorder: Recorder,
        mail: HubMail,
        failures: Failures,
        on_progress: Callable[[], None],
    ) -> None:
        super().__init__(daemon=True)
        self.recorder = recorder
        self._coordinator = coordinator
        self._plan = coordinator.plan
        self._cells = coordinator.plan.cells
        self._training = training
        self._held_out = held_out
        self._mail = mail
        self._failures = failures
        self._on_progress = on_progress
        self._requests: dict[tuple[GroupId, int], Address] = {}
        """Turns that wait for a rank, by their group and their sample's number."""
        self._unscored: dict[GroupId, Address] = {}
        self._scored: dict[GroupId, ScoredGroup] = {}
        self._records: defaultdict[int, StepRecord] = defaultdict(StepRecord)
        self._archiving: dict[int, StepRecord] = {}
        """The steps of which some node has yet to write its part."""
        self._own_events: deque[Event] = deque()
        self._yet_to_leave = 2 * self._cells.ranks
        """Each rank's worker, and its server thread."""
        self._is_stopping = False
        self._roles_are_real = True
        """In a replay, ranks that the coordinator has moved to rollout go on training."""

    def run(self) -> None:
        with self._failures.end_the_job():
            self._origin = time.perf_counter()
            step = self._plan.first_step
            self.recorder.start()
            self._send(self._coordinator.start())
            while self._yet_to_leave or self._archiving:
                # Steps can be reported by different ranks, and so out of order.
                step = self._record_from(step)
                self._handle(self._next_report())
            for rank in range(self._cells.ranks):
                self._mail.send_errand(rank, messages.Shutdown())
            self._mail.flush()
            self.recorder.wait_for(self._record_from(step))
            self.recorder.trackers.close()

    def _next_report(self) -> Report:
        if self._own_events:
            return self._own_events.popleft()
        return self._mail.receive(self._is_tick_due)

    def _record_from(self, step: int) -> int:
        """Record the steps that are whole. Returns the first that is not."""
        while self._is_whole(step):
            self.recorder.record(step, self._records.pop(step))
            step += 1
        return step

    def _is_whole(self, step: int) -> bool:
        record = self._records[step]
        updates = self._plan.updates_per_step if step < self._plan.steps else 0
        return record.is_closed and len(record.updates) == updates and record.is_measured

    def _now(self) -> float:
        return time.perf_counter() - self._origin

    def _is_tick_due(self) -> bool:
        return not self._is_stopping and self._now() >= self._coordinator.wake_at

    def _handle(self, report: Report) -> None:
        self._on_progress()
        match report:
            case messages.UpdateReport(step, metrics):
                self._records[step].updates.append(metrics)
            case messages.Measured(step, losses):
                self._records[step].held_out_losses |= losses
            case messages.Archived(step):
                self._note_archived(step)
            case messages.Left():
                self._yet_to_leave -= 1
            case _ if self._is_stopping:
                pass
            case messages.Interrupted():
                # Every update that has been ordered comes before this, on every rank.
                stop = Stop(is_early=True)
                self._send([(engine, stop) for engine in range(self._cells.engines)])
            case messages.EpisodeReport(event, requests, results):
                self._requests |= requests
                for home, address in results.items():
                    self._mail.send_errand(home, messages.Deliver(address))
                self._tell(event)
            case messages.UnscoredGroup(name, address):
                self._unscored[name] = address
                self._tell(Rewarded(name))
            case ScoredGroup(event):
                self._scored[event.group] = report
                self._tell(event)
            case _:
                self._tell(report)

    def _tell(self, event: Event) -> None:
        self._send(self._coordinator.handle(event, self._now()))

    def _send(self, orders: Orders) -> None:
        for engine, command in orders:
            ranks = self._cells.engine_ranks(engine)
            if isinstance(command, Stop):
                self._is_stopping = True
                for rank in ranks:
                    self._mail.send_errand(rank, messages.Finish())
            if isinstance(command, Close):
                self._close(command)
                continue
            if isinstance(command, Read):
                self._read(command)
                continue
            payload = self._payload(command)
            if payload and isinstance(payload[0], Task) and payload[0].home is not None:
                assert isinstance(command, Generate)
                self._begin_without_an_engine(engine, command, payload)
                continue
            self._mail.send(ranks[0], Message(for_ranks(command, self._cells), payload))
            if isinstance(command, Generate | Train) and command.reason and self._roles_are_real:
                self._note_move(ranks[0], command)

    def _note_move(self, rank: int, command: Generate | Train) -> None:
        role = Role.TRAINING if isinstance(command, Train) else Role.ROLLOUT
        move = {"rank": self._cells.around(rank)[0], "to": role, "reason": command.reason}
        self._records[self._coordinator.state.step].moves.append(move)

    def _payload(self, command: Command) -> tuple[Any, ...]:
        match command:
            case Generate(parts, version):
                return tuple(self._work_for(part, version) for part in parts)
            case Score(group):
                return (self._unscored.pop(group),)
            case Train(rounds):
                names = {batch.group for seats in rounds for seat in seats for batch in seat}
                scored = [self._scored[name] for name in names]
                return tuple(ToTrain(s.event.group, s.address, s.advantages) for s in scored)
        return ()

    def _work_for(self, part: Part, version: int) -> Task | list[Address]:
        """The task of a group that begins, or else where its samples' requests are."""
        name = part.group
        if (name, part.samples[0]) in self._requests:
            return [self._requests.pop((name, number)) for number in part.samples]
        return self._task_of(name, version)

    def _task_of(self, name: GroupId, version: int) -> Task:
        if name.kind is Kind.EVALUATION:
            return self._held_out[name.source].at(version, name.position, name.draw)
        return self._training.at(name.step, name.position, name.draw)

    def _read(self, command: Read) -> None:
        """The ranks take turns to read rows, from the last one down."""
        for name in command.groups:
            home = self._cells.ranks - 1 - name.position % self._cells.ranks
            self._mail.send_errand(home, messages.Begin(name, self._task_of(name, name.step)))

    def _begin_without_an_engine(
        self, engine: int, command: Generate, tasks: tuple[Task, ...]
    ) -> None:
        """No rank has to change its role to read stored samples."""
        self._roles_are_real = False
        self._own_events.append(Generated(engine, 0.0, command.parts))
        for part, task in zip(command.parts, tasks, strict=True):
            assert task.home is not None
            self._mail.send_errand(task.home, messages.Begin(part.group, task))

    def _close(self, command: Close) -> None:
        record = self._records[command.step]
        record.groups = [self._scored.pop(name) for name in command.groups]
        record.dropped = [self._scored.pop(name) for name in command.dropped]
        record.is_closed = True
        errands = self.recorder.errands(command.step, record)
        for rank, errand in errands:
            self._mail.send_errand(rank, errand)
        record.unwritten_parts = len(errands)
        if errands:
            self._archiving[command.step] = record
        else:
            record.is_archived.set()

    def _note_archived(self, step: int) -> None:
        record = self._archiving[step]
        record.unwritten_parts -= 1
        if not record.unwritten_parts:
            del self._archiving[step]
            record.is_archived.set()
