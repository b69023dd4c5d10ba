"""Calls the user's tools from a rank, in helper processes and with a time limit."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rankshift.config import Config
from rankshift.errors import JobError, UnsupportedError
from rankshift.storage.code import Code
from rankshift.tools.functions import Result, failure, tool_service
from rankshift.usercode.helper import HelperPool


class ToolPool:
    def __init__(self, config: Config, code: Code, on_timeout: Callable[[], object]) -> None:
        self.names = {path.rpartition(":")[2] for path in config.tools.functions}
        self._settings = config.tools
        self._same_bits = config.repeats_rollout
        service = tool_service(config.tools.functions, config.tools.timeout_seconds)
        self._helpers = HelperPool(service, code, on_timeout)
        self._threads = ThreadPoolExecutor(config.tools.processes)

    async def call(self, name: str, arguments: dict[str, Any], seed: int) -> Result:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._call, name, arguments, seed)

    def close(self) -> None:
        """Calls that are under way fail."""
        self._helpers.close()
        self._threads.shutdown(cancel_futures=True)

    def _call(self, name: str, arguments: dict[str, Any], seed: int) -> Result:
        timeout_s = self._settings.timeout_seconds
        longest = self._settings.max_observation_chars
        try:
            return self._helpers.ask(
                "call", name, arguments, longest, seed=seed, timeout_s=timeout_s
            )
        except UnsupportedError as error:
            raise JobError(f"tools.functions: {error}") from None
        except TimeoutError:
            cause = f"{name} gave no answer in {timeout_s:g} s"
        except JobError:
            cause = f"{name} crashed"
        if self._same_bits or self._helpers.is_closed:
            raise JobError(
                f"the tool {cause}. A reproducible run cannot leave a result to the clock or the "
                "machine: raise tools.timeout_seconds, or have the tool refuse such a call."
            )
        return failure(cause)
