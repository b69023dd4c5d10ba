"""What happens between two turns: the calls are read and run, and their results appended."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Semaphore

from rankshift.chat.format import ChatFormat
from rankshift.config import Config
from rankshift.data.prompts import Message
from rankshift.environments.adapter import UnsupportedError
from rankshift.environments.live import LiveEnvironments
from rankshift.episodes.group_state import Episode, Stage, Strand
from rankshift.errors import JobError
from rankshift.samples import TOKEN_VERSIONS, TOOL_MASK
from rankshift.storage.code import Code
from rankshift.tools.functions import Result, failure, tool_service
from rankshift.usercode.helper import HelperPool

# An environment's call only waits, so each gets a thread.
MOST_WAITING = 4096


class ToolTurns:
    def __init__(
        self,
        config: Config,
        chat_format: ChatFormat,
        code: Code,
        on_failure: Callable[[], object],
        environments: LiveEnvironments | None,
    ) -> None:
        tools = config.tools
        self._config = config
        self._format = chat_format
        self.environments = environments
        self._functions = {path.rpartition(":")[2] for path in tools.functions}
        self._helpers = HelperPool(tool_service(tools.functions), code, on_failure)
        self._places = Semaphore(tools.processes)
        self._threads = ThreadPoolExecutor(MOST_WAITING if environments else tools.processes)

    def read(self, episode: Episode, strand: Strand) -> bool:
        """Note the turn that has just ended. Returns whether it needs an answer."""
        sample, start = strand.sample, strand.turn_start
        sample.columns.setdefault(TOOL_MASK, [1] * len(sample.ids))
        turn = self._format.read(sample.ids[start:], episode.prompt_ids + sample.ids[:start])
        strand.said.append(turn)
        strand.chat.append(turn.message)
        # A call that the limit on tokens has cut off says nothing about the model's format.
        if self._is_whole(episode, strand):
            strand.counts.update(read_calls=len(turn.calls), unread_calls=turn.unread_calls)
            if turn.calls and not self._may_go_on(episode, strand):
                strand.counts.update(at_turn_limit=1)
        if self.environments:
            return not strand.lost
        return self._may_go_on(episode, strand) and bool(turn.calls)

    def open(self, episode: Episode, version: int) -> Iterator[Episode]:
        assert self.environments
        return self.environments.open(episode, version, self._threads)

    def answer(self, episode: Episode) -> None:
        """Run the samples' calls side by side. Safe from any thread."""
        spread = self._threads.map if len(episode.strands) > 1 else map
        list(spread(partial(self._answer, episode), episode.strands.values()))

    def _is_whole(self, episode: Episode, strand: Strand) -> bool:
        """Whether the last turn has ended, by an EOS or at `max_turn_tokens`."""
        return strand.sample.ended or strand.turn_tokens == episode.max_turn_tokens

    def _may_go_on(self, episode: Episode, strand: Strand) -> bool:
        most = self._config.tools.max_turns
        return self._is_whole(episode, strand) and (most is None or strand.turns < most)

    def _answer(self, episode: Episode, strand: Strand) -> None:
        began, sample, strand.stage = time.perf_counter(), strand.sample, Stage.DONE
        messages = self._messages(episode, strand)
        if messages and not strand.lost and self._may_go_on(episode, strand):
            stop_id = sample.ids[-1] if sample.ended else None
            ids = self._format.reply_ids(strand.said[-1], stop_id, messages, episode.entry.row)
            if len(ids) < episode.room(strand):
                strand.read(ids, sample.columns[TOKEN_VERSIONS][-1])
                strand.chat += messages
                strand.stage = Stage.SAMPLING
            else:
                sample.ended = False
        elif strand.turn_tokens == episode.max_turn_tokens:
            sample.ended = True
        if messages and not strand.lost and not self._may_go_on(episode, strand):
            strand.counts.update(at_turn_limit=1)
        if self.environments and strand.stage is Stage.DONE:
            self.environments.finish(episode, strand)
        strand.counts.update(answers=1, tool_ms=round(1e3 * (time.perf_counter() - began)))

    def _messages(self, episode: Episode, strand: Strand) -> list[Message]:
        turn, own, messages = strand.chat[-1], self.environments, []
        if own and "tool_calls" not in turn and self._is_whole(episode, strand):
            text = own.reply(episode, strand)
            return [] if text is None else [{"role": "user", "content": text}]
        calls = turn.get("tool_calls", ()) if self._may_go_on(episode, strand) else ()
        for seed, call in enumerate((each["function"] for each in calls), strand.turn_seed):
            if own and call["name"] not in self._functions:
                result = own.ask(
                    episode, strand, "call", call["name"], call["arguments"], seed=seed
                )
            else:
                with self._places:
                    result = self._run(call, seed)
            text, has_failed = result or failure("lost")
            messages.append({"role": "tool", "name": call["name"], "content": text})
            strand.counts.update(calls=1, failures=has_failed)
        return messages

    def _run(self, call: dict[str, object], seed: int) -> Result:
        timeout_s = self._config.tools.timeout_seconds
        longest = self._config.tools.max_observation_chars
        try:
            return self._helpers.ask(
                "call", call["name"], call["arguments"], longest, seed=seed, timeout_s=timeout_s
            )
        except UnsupportedError as error:
            raise JobError(f"tools.functions: {error}") from None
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
        if self.environments:
            self.environments.forks.stop()
        self._helpers.close()
        self._threads.shutdown()
        self._helpers.close()
