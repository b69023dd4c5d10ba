"""A fresh process in which reward functions run: no GPU, no MPI, and it can be killed."""

import os
import random
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

from rankshift.errors import InputError, JobError
from rankshift.processes import clean_environment, die_with_parent
from rankshift.rollout.rewards import Reward

_IMPORT_SECONDS = 600.0
_SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
}


class RewardInfo(NamedTuple):
    name: str
    source: str | None
    required: list[str]


class Helper:
    """The rank's end of one helper process. Start it from a thread that outlives it."""

    def __init__(self, rewards: list[str]) -> None:
        self._names = rewards
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=clean_environment() | _SETTINGS,
                start_new_session=True,
            )
        try:
            self.rewards = [RewardInfo(*info) for info in self._ask(rewards, _IMPORT_SECONDS)]
        except BaseException:
            self.close()
            raise

    def score(
        self, arguments: dict[str, list[Any]], seed: int, timeout_s: float
    ) -> list[list[float | None]]:
        """Each reward's scores. After a TimeoutError the helper must be closed."""
        return self._ask((arguments, seed), timeout_s)

    def close(self) -> None:
        """End the helper, and whatever a reward function has started."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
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
        rewards = [Reward(name) for name in pipe.recv()]
        pipe.send([(reward.name, reward.source, reward.required) for reward in rewards])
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
    sys.path.append(os.getcwd())
    _serve(Connection(int(sys.argv[1])))
