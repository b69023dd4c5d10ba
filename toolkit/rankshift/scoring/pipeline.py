"""Takes a finished group through its scorers, into the node store, and tells the hub of it."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from rankshift.algorithm.presets import Algorithm
from rankshift.comm.failure import Failures
from rankshift.comm.messages import Address, Report, ScoredGroup, UnscoredGroup
from rankshift.comm.node_store import NodeStore
from rankshift.config import Config
from rankshift.errors import JobError
from rankshift.processes import allowed_cores
from rankshift.samples.group import Group
from rankshift.samples.summary import GroupSummary
from rankshift.schedule.messages import GroupId, Kind, Scored
from rankshift.scoring.scorer import Scorer
from rankshift.storage import trajectories
from rankshift.train.cut import Cut


class ScoringPipeline:
    def __init__(
        self,
        config: Config,
        algorithm: Algorithm,
        cut: Cut,
        on_cpu: Mapping[str, Sequence[Scorer]],
        on_device: Mapping[str, Sequence[Scorer]],
        store: NodeStore,
        send: Callable[[Report], None],
        failures: Failures,
    ) -> None:
        """The scorers are by a task's `set_key`.

        Those `on_cpu` run in threads of the group's home. The others run on any worker.
        """
        self._algorithm = algorithm
        self._cut = cut
        self._keeps_versions = config.rollout.is_first_done
        self._is_supervised = config.is_supervised
        self._on_cpu = on_cpu
        self._on_device = on_device
        self._store = store
        self._send = send
        self._failures = failures
        self._is_closed = False
        processes = config.scoring.processes
        # Rewards often wait rather than compute, so a core can serve two.
        threads = min(8, 2 * len(allowed_cores())) if processes == "auto" else processes
        self._threads = ThreadPoolExecutor(threads)

    def submit(self, name: GroupId, group: Group) -> None:
        self._threads.submit(self._score_or_end_the_job, name, group)

    def score_on_device(self, address: Address) -> None:
        """Finish an UnscoredGroup. Only the worker's thread may use the device."""
        ((name, group, seconds),) = self._store.take_objects([address])
        for scorer in self._on_device[group.task.set_key]:
            scorer(group)
        self._finish(name, group, seconds)

    def stop(self) -> None:
        """From here on a scorer that fails does not end the job."""
        self._is_closed = True

    def close(self) -> None:
        """Groups that are not scored yet are dropped."""
        self.stop()
        self._threads.shutdown(cancel_futures=True)

    def _score_or_end_the_job(self, name: GroupId, group: Group) -> None:
        with self._failures.end_the_job():
            try:
                self._score(name, group)
            except JobError:
                if not self._is_closed:
                    raise

    def _score(self, name: GroupId, group: Group) -> None:
        assert group.task
        began = time.perf_counter()
        for scorer in self._on_cpu[group.task.set_key]:
            scorer(group)
        seconds = time.perf_counter() - began
        if self._on_device[group.task.set_key]:
            self._send(UnscoredGroup(name, self._store.put_object((name, group, seconds))))
        else:
            self._finish(name, group, seconds)

    def _finish(self, name: GroupId, group: Group, seconds: float) -> None:
        group.settle_rewards()
        group.drop_implied_columns(self._keeps_versions)
        address = self._store.put(trajectories.encode([group]))
        if name.kind is Kind.TRAINING:
            group.advantages = self._algorithm.users_advantages(group)
        summary = GroupSummary.of(group, seconds)
        self._send(ScoredGroup(self._event(name, group), address, summary, group.advantages))

    def _event(self, name: GroupId, group: Group) -> Scored:
        # Trainers measure the loss of a supervised run's held-out rows.
        if name.kind is Kind.EVALUATION and not self._is_supervised:
            return Scored(name, divisor=0, batches=())
        return Scored(
            name,
            divisor=self._algorithm.divisor(group),
            batches=self._cut.sizes(group),
            is_flat=self._algorithm.is_flat(group),
            rewards=tuple(each.reward for each in group.samples if each.reward is not None),
        )
