"""A rank's server thread: it does what others need, whatever the worker is busy with."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from rankshift.comm import messages
from rankshift.comm.failure import Failures
from rankshift.comm.mail import WorkerMail
from rankshift.comm.node_store import NodeStore
from rankshift.episodes.runner import EpisodeRunner
from rankshift.storage import files, trajectories
from rankshift.storage.images import keep_images

# The longest time between two looks at the mail, where a worker or an episode may wait for it.
_PROMPT_PAUSE_S = 1e-3
# Elsewhere it only archives, and takes in the few turns that were preempted.
_EASY_PAUSE_S = 1e-2


class Server(threading.Thread):
    def __init__(
        self,
        mail: WorkerMail,
        store: NodeStore,
        runner: EpisodeRunner,
        failures: Failures,
        is_awaited: bool,
    ) -> None:
        """`is_awaited` says whether its answers often hold up another rank or an episode."""
        super().__init__(daemon=True)
        self._mail = mail
        self._store = store
        self._runner = runner
        self._failures = failures
        self._pause_s = _PROMPT_PAUSE_S if is_awaited else _EASY_PAUSE_S

    def run(self) -> None:
        """Until the hub shuts it down. It never waits for another rank, which may wait for it."""
        with (
            self._failures.end_the_job(),
            ThreadPoolExecutor(1) as for_episodes,
            ThreadPoolExecutor(1) as for_archives,
        ):
            while True:
                match self._mail.next_errand(self._pause_s):
                    case messages.Fetch() as request:
                        self._store.answer(request)
                    case messages.Deliver() as errand:
                        for_episodes.submit(self._guarded, self._deliver, errand)
                    case messages.Begin() as errand:
                        for_episodes.submit(self._guarded, self._begin, errand)
                    case messages.Archive() as errand:
                        for_archives.submit(self._guarded, self._archive, errand)
                    case messages.Finish():
                        for_episodes.submit(self._guarded, self._mail.send, messages.Left())
                    case messages.Shutdown():
                        self._mail.flush_answers()
                        return

    def _guarded(self, work: Callable[[Any], None], argument: Any) -> None:
        with self._failures.end_the_job():
            work(argument)

    def _deliver(self, errand: messages.Deliver) -> None:
        (results,) = self._store.take_objects([errand.address])
        self._runner.deliver(results)

    def _begin(self, errand: messages.Begin) -> None:
        self._runner.begin({errand.name: errand.task}, version=errand.task.step)

    def _archive(self, errand: messages.Archive) -> None:
        groups = []
        for position, address in errand.addresses.items():
            (image,) = self._store.fetch([address], remove=True)
            (group,) = trajectories.decode(image)
            groups.append(replace(group, step=errand.filed_under, position=position))
        with files.writing(errand.path):
            errand.path.parent.mkdir(exist_ok=True)
        keep_images(groups, errand.path)
        files.write_bytes(errand.path, trajectories.encode(groups))
        self._mail.send(messages.Archived(errand.step))
