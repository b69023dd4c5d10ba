"""Runs the episodes of the groups that have begun on this rank, in a thread of their own.

So they go on whatever the worker is busy with. The coordinator hears when a sample wants a turn and
when one has ended, and gives each turn to any rank.
"""

import asyncio
import threading
from collections.abc import Callable, Mapping

from rankshift.chat.format import ChatFormat
from rankshift.comm.failure import Failures
from rankshift.comm.messages import EpisodeReport, Report
from rankshift.comm.node_store import NodeStore
from rankshift.episodes.group_state import GroupState, SampleSampler
from rankshift.episodes.sampler import Episode, TurnRequest, TurnResult
from rankshift.samples.group import Group
from rankshift.samples.task import Task
from rankshift.schedule.messages import Crowded, Generated, GroupId, Part, Resumed


class EpisodeRunner:
    def __init__(
        self,
        rank: int,
        engine_number: int,
        formats: Mapping[str, ChatFormat],
        store: NodeStore,
        send: Callable[[Report], None],
        score: Callable[[GroupId, Group], None],
        failures: Failures,
        same_bits: bool,
    ) -> None:
        """`score` gets each finished group, and must not block."""
        self.episodes: Mapping[str, Episode] = {}
        """By a task's `set_key`, as `formats` are."""
        self._rank = rank
        self._engine_number = engine_number
        self._formats = formats
        self._store = store
        self._send = send
        self._score = score
        self._failures = failures
        self._same_bits = same_bits
        self._groups: dict[GroupId, GroupState] = {}
        self._changed: dict[GroupId, GroupState] = {}
        self._running: set[asyncio.Task[None]] = set()
        self._is_crowded = False
        self._is_closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def begin(self, tasks: dict[GroupId, Task], version: int) -> list[TurnRequest]:
        """Start these groups. Returns the first turns of those whose samples all ask at once.

        The others are reported as paused, and later as resumed.
        """
        return asyncio.run_coroutine_threadsafe(self._begin(tasks, version), self._loop).result()

    def deliver(self, results: list[TurnResult]) -> None:
        """Let episodes go on with their turns. Call it after the coordinator has heard of those."""
        self._loop.call_soon_threadsafe(self._deliver, results)

    def note_crowded(self) -> None:
        """Some samples can begin only when others have ended, so none may wait for its group."""
        self._send(Crowded())
        self._loop.call_soon_threadsafe(self._stop_waiting)

    def stop(self) -> None:
        """From here on nothing is reported, and an episode that fails does not end the job."""
        self._is_closed = True
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop).result()

    def close(self) -> None:
        """Episodes that are under way are dropped."""
        self.stop()
        asyncio.run_coroutine_threadsafe(self._cancel_all(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _begin(self, tasks: dict[GroupId, Task], version: int) -> list[TurnRequest]:
        groups = [
            GroupState(name, task, version, self._rank, self._note_change)
            for name, task in tasks.items()
        ]
        for group in groups:
            for number in range(group.size):
                running = asyncio.create_task(self._run(group, number))
                self._running.add(running)
                running.add_done_callback(self._running.discard)
        # Each episode now runs until it first has to wait.
        await asyncio.sleep(0)
        requests = []
        paused = []
        for group in groups:
            self._groups[group.name] = group
            if group.all_want_a_turn:
                requests += group.take_news()[0]
            elif not group.task.ends_with_its_turn:
                paused.append(Part(group.name, tuple(range(group.size))))
            self._note_change(group)
        if paused:
            self._send(Generated(self._engine_number, 0.0, paused=tuple(paused)))
        return requests

    async def _run(self, group: GroupState, number: int) -> None:
        sampler = SampleSampler(group, number, self._formats[group.task.set_key])
        try:
            episode = self.episodes[group.task.set_key]
            sample = await episode(group.task, sampler, group.task.seeds[number])
            sample.counts += sampler.counts
            group.finish(number, sample)
        except (Exception, asyncio.CancelledError):
            if not self._is_closed:
                with self._failures.end_the_job():
                    raise

    def _deliver(self, results: list[TurnResult]) -> None:
        with self._failures.end_the_job():
            for result in results if not self._is_closed else ():
                self._groups[result.group].deliver(result)

    def _stop_waiting(self) -> None:
        self._is_crowded = True
        for group in self._groups.values():
            self._note_change(group)

    def _note_change(self, group: GroupState) -> None:
        """Samples that move on in one round of the loop share a report."""
        if group.name not in self._groups:
            return
        if not self._changed:
            self._loop.call_soon(self._report_changes)
        self._changed[group.name] = group

    def _report_changes(self) -> None:
        changed = self._changed
        self._changed = {}
        with self._failures.end_the_job():
            for group in changed.values():
                if not (self._is_closed or self._holds_back(group)):
                    self._report(group)

    def _holds_back(self, group: GroupState) -> bool:
        """Whether the group's requests wait for one another.

        For the same bits a group's turn is one batch. Otherwise only its first turns wait, so that
        an engine can read a prompt that they share once.
        """
        if self._decodes_singly(group):
            return False
        waits = self._same_bits or not (group.has_begun or self._is_crowded)
        return waits and group.is_between_turns

    def _decodes_singly(self, group: GroupState) -> bool:
        """For the same bits, turns that the clock has brought together must not share a batch."""
        return self._same_bits and group.task.asks_in_any_order

    def _report(self, group: GroupState) -> None:
        requests, ended = group.take_news()
        # Otherwise the rank that made the turn has reported the sample's end.
        if (requests or ended) and not group.task.ends_with_its_turn:
            batches = [requests]
            if requests and self._decodes_singly(group):
                batches = [[request] for request in requests]
            for batch in batches:
                part = Part(group.name, tuple(request.number for request in batch))
                addresses = {(r.group, r.number): self._store.put_object(r) for r in batch}
                self._send(EpisodeReport(Resumed(part, ended), addresses))
                ended = 0
        if len(group.samples) == group.size:
            del self._groups[group.name]
            samples = [group.samples[number] for number in range(group.size)]
            self._score(group.name, Group.of(group.task, samples, group.version))

    async def _cancel_all(self) -> None:
        running = list(self._running)
        for each in running:
            each.cancel()
        await asyncio.gather(*running, return_exceptions=True)
