"""A fresh process in which reward functions run: no GPU, no MPI, and it can be killed."""

import os
import random
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

from rankshift.errors import InputError, JobError
from rankshift.processes import clean_environment, die_with_parent
from rankshift.rollout.frozen import Code, Importer
from rankshift.rollout.rewards import Reward

_IMPORT_SECONDS = 600.0
_FOR_THE_RANK = (signal.SIGUSR2, signal.SIGTERM)
_SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
}


@contextmanager
def _signals_held() -> Iterator[None]:
    """A child inherits this, and so is safe until it has its handlers."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _FOR_THE_RANK)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


class RewardInfo(NamedTuple):
    name: str
    source: str | None
    required: list[str]


class Helper:
    """The rank's end of one helper process. Start it from a thread that outlives it."""

    def __init__(self, rewards: list[str], code: Code) -> None:
        self._names = rewards
        self._pipe, theirs = Pipe()
        with theirs, _signals_held():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=clean_environment() | _SETTINGS,
                start_new_session=True,
            )
        try:
            infos, self.code = self._ask((rewards, code), _IMPORT_SECONDS)
            self.rewards = [RewardInfo(*info) for info in infos]
        except BaseException:
            self.close()
            raise

    def score(
        self, arguments: dict[str, list[Any]], seed: int, timeout_s: float
    ) -> list[list[float | None]]:
        """Each reward's scores. After a TimeoutError the helper must be closed."""
        return self._ask((arguments, seed), timeout_s)

    def kill(self) -> None:
        """End the helper, and whatever a reward function has started. Safe from any thread."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._pipe.close()

    def _ask(self, question: Any, timeout_s: float) -> Any:
        names = ", ".join(self._names)
        try:
            self._pipe.send(question)
            answer = self._pipe.recv() if self._pipe.poll(timeout_s) else None
        except (EOFError, ConnectionError):
            status = self._process.wait()
            raise JobError(f"the process that ran {names} ended with status {status}.") from None
        if answer is None:
            raise TimeoutError(f"{names} gave no answer in {timeout_s:g} s")
        if isinstance(answer, Exception):
            raise answer
        return answer


def _serve(pipe: Connection) -> None:
    try:
        names, code = pipe.recv()
        sys.meta_path.insert(0, importer := Importer(code))
        rewards = [Reward(name, importer) for name in names]
        infos = [(reward.name, reward.source, reward.required) for reward in rewards]
        pipe.send((infos, importer.imported()))
        while True:
            arguments, seed = pipe.recv()
            # A reward that draws random numbers gets the same ones in whichever helper it runs.
            random.seed(seed)
            if "numpy" in sys.modules:
                sys.modules["numpy"].random.seed(seed % 2**32)
            pipe.send([reward(arguments) for reward in rewards])
    except (InputError, JobError) as error:
        pipe.send(error)
    except (EOFError, ConnectionError):
        return


if __name__ == "__main__":
    die_with_parent()
    # Slurm signals every process of a job. The rank decides when its helpers end.
    for number in _FOR_THE_RANK:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FOR_THE_RANK)
    sys.path.append(os.getcwd())
    _serve(Connection(int(sys.argv[1])))
