"""Where a rank's samples wait while their environment's server has no session for them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from rankshift.config import Config
from rankshift.environments.hosted import NoRoom
from rankshift.errors import JobError
from rankshift.printing import log

_FIRST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 0.5


def sessions_wanted(config: Config) -> int:
    """In the whole job, without its held-out sets. All steps within the lag begin together."""
    rollout = config.rollout
    steps = min(config.steps, rollout.lag + 1)
    return steps * rollout.prompts_per_step * rollout.samples_per_prompt


class WaitingLine:
    """Only the first in line asks the server again. Waiting holds no thread, which others need."""

    def __init__(self, config: Config, on_crowded: Callable[[], object]) -> None:
        self._config = config
        self._on_crowded = on_crowded
        self._front = asyncio.Lock()
        self._has_warned = False

    async def call(self, attempt: Callable[[], Awaitable[Any]]) -> Any:
        """Repeat a call for as long as the server has no room for it, and return its answer."""
        answer = await attempt()
        if not isinstance(answer, NoRoom):
            return answer
        began = time.monotonic()
        async with self._front:
            self._warn(answer)
            pause_s = _FIRST_PAUSE_S
            while True:
                answer = await attempt()
                if not isinstance(answer, NoRoom):
                    return answer
                self._check_may_wait(answer, time.monotonic() - began)
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _warn(self, refusal: NoRoom) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        self._on_crowded()
        log.warning(f"samples wait for room, which slows the job. {self._advice(refusal)}.")

    def _check_may_wait(self, refusal: NoRoom, waited_s: float) -> None:
        # There a group's samples go through their turns together, so they can block each other.
        if self._config.repeats_rollout and waited_s > self._config.tools.timeout_seconds:
            raise JobError(
                f"a reproducible run cannot let its samples take turns. {self._advice(refusal)}, "
                "or set reproducible=replay."
            )

    def _advice(self, refusal: NoRoom) -> str:
        wanted = []
        if not self._config.eval.only:
            wanted.append(f"{sessions_wanted(self._config):,} sessions")
        if self._config.eval_sets:
            wanted.append("a session for each held-out sample")
        return (
            f"The job wants {' and '.join(wanted)} at once, and the environment's server is full "
            f"({refusal.cause}). Raise its max_concurrent_envs"
        )
