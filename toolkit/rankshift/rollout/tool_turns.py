"""What happens between two turns: the calls are read and run, and their results appended."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from rankshift.config import Config
from rankshift.errors import JobError
from rankshift.models.tokenizer import Tokenizer
from rankshift.rollout.episode import Episode, Stage, Strand
from rankshift.rollout.tool_format import ToolFormat
from rankshift.rollout.tools import Result, failure, tool_service
from rankshift.samples import TOKEN_VERSIONS, TOOL_MASK
from rankshift.storage.code import Code
from rankshift.usercode.helper import HelperPool


class ToolTurns:
    def __init__(
        self, config: Config, tokenizer: Tokenizer, code: Code, on_failure: Callable[[], object]
    ) -> None:
        self._config, self._format = config, ToolFormat(tokenizer)
        self._helpers = HelperPool(tool_service(config.tools.functions), code, on_failure)
        self._threads = ThreadPoolExecutor(config.tools.processes)

    def read(self, episode: Episode, strand: Strand) -> bool:
        """Note the turn that has just ended. Returns whether it has calls to be run."""
        sample, start = strand.sample, strand.turn_start
        sample.columns.setdefault(TOOL_MASK, [1] * len(sample.ids))
        message = self._format.read(sample.ids[start:], episode.prompt_ids + sample.ids[:start])
        strand.chat.append(message)
        may_go_on = sample.ended and strand.turns < self._config.tools.max_turns
        return may_go_on and "tool_calls" in message

    def answer(self, episode: Episode) -> None:
        """Run the samples' calls side by side. Safe from any thread."""
        list(self._threads.map(partial(self._answer, episode), episode.strands.values()))

    def _answer(self, episode: Episode, strand: Strand) -> None:
        began, sample, messages = time.perf_counter(), strand.sample, []
        for at, call in enumerate(each["function"] for each in strand.chat[-1]["tool_calls"]):
            result = self._run(call, strand.turn_seed + at)
            messages.append({"role": "tool", "name": call["name"], "content": result.text})
            strand.counts.update(calls=1, failures=result.has_failed)
        if len(ids := self._format.results(messages)) < episode.room(strand):
            values = {TOOL_MASK: 0, TOKEN_VERSIONS: sample.columns[TOKEN_VERSIONS][-1]}
            sample.extend(ids, [0.0] * len(ids), values)
            strand.chat += messages
            strand.stage, strand.turn_start = Stage.SAMPLING, len(sample.ids)
        else:
            sample.ended, strand.stage = False, Stage.DONE
        strand.counts.update(answers=1, tool_ms=round(1e3 * (time.perf_counter() - began)))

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
        if self._config.repeats_rollout or self._helpers.is_closed:
            raise JobError(
                f"the tool {cause}. A reproducible run cannot leave a result to the clock or the "
                "machine: raise tools.timeout_seconds, or have the tool refuse such a call."
            )
        return failure(cause)

    def close(self) -> None:
        self._helpers.close()
        self._threads.shutdown()
        self._helpers.close()
