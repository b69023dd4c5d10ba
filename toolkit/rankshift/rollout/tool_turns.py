"""What happens between two turns: the calls are read and run, and their results appended."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from rankshift.config import Config
from rankshift.errors import JobError
from rankshift.models.tokenizer import Tokenizer
from rankshift.rollout.episode import Episode
from rankshift.rollout.tool_format import ToolFormat
from rankshift.rollout.tools import Result, failure, tool_service
from rankshift.samples import TOOL_MASK
from rankshift.storage.code import Code
from rankshift.usercode.helper import HelperPool


class ToolTurns:
    def __init__(
        self, config: Config, tokenizer: Tokenizer, code: Code, on_failure: Callable[[], object]
    ) -> None:
        self._config, self._format = config, ToolFormat(tokenizer)
        self._helpers = HelperPool(tool_service(config.tools.functions), code, on_failure)
        self._threads = ThreadPoolExecutor(config.tools.processes)

    def read(self, episode: Episode, turns: dict[int, list[int]]) -> None:
        """Note the turn that each of these samples has ended, and which have calls to be run."""
        episode.chats = episode.chats or [[] for _ in episode.samples]
        episode.going_on = []
        for number, ids in sorted(turns.items()):
            sample = episode.samples[number]
            sample.columns.setdefault(TOOL_MASK, [1] * len(ids))
            message = self._format.read(ids, episode.prompt_ids + sample.ids[: -len(ids)])
            episode.chats[number].append(message)
            may_go_on = sample.ended and episode.turns < self._config.tools.max_turns
            if may_go_on and "tool_calls" in message:
                episode.going_on.append(number)

    def answer(self, episode: Episode) -> None:
        """Run the samples' calls side by side. Safe from any thread."""
        began, asking, episode.going_on = time.perf_counter(), episode.going_on, []
        answers = self._threads.map(partial(self._run_calls, episode), asking)
        for number, results in zip(asking, answers, strict=True):
            episode.tools.calls += len(results)
            episode.tools.failures += sum(result.has_failed for _, result in results)
            messages = [{"role": "tool", "name": name, "content": r.text} for name, r in results]
            if len(ids := self._format.results(messages)) < episode.room(number):
                episode.samples[number].extend(ids, [0.0] * len(ids), {TOOL_MASK: 0})
                episode.chats[number] += messages
                episode.going_on.append(number)
            else:
                episode.samples[number].ended = False
        episode.tools.seconds += time.perf_counter() - began

    def _run_calls(self, episode: Episode, number: int) -> list[tuple[str, Result]]:
        calls = [call["function"] for call in episode.chats[number][-1]["tool_calls"]]
        seed = episode.seed_of(number)
        return [(call["name"], self._run(call, seed + at)) for at, call in enumerate(calls)]

    def _run(self, call: dict[str, object], seed: int) -> Result:
        timeout_s = self._config.tools.timeout_seconds
        try:
            return self._helpers.ask(
                "call", call["name"], call["arguments"], seed=seed, timeout_s=timeout_s
            )
        except TimeoutError:
            cause = f"{call['name']} gave no answer in {timeout_s:g} s"
        except JobError:
            cause = f"{call['name']} crashed"
        if self._config.reproducible or self._helpers.is_closed:
            raise JobError(
                f"the tool {cause}. A reproducible run cannot leave a result to the clock or the "
                "machine: raise tools.timeout_seconds, or have the tool refuse such a call."
            )
        return failure(cause)

    def close(self) -> None:
        self._helpers.close()
        self._threads.shutdown()
        self._helpers.close()
