"""The environments that live on this rank, which is their samples' home."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from functools import partial
from typing import Any

from rankshift.chat.tokenizer import Tokenizer
from rankshift.config import Config
from rankshift.data.prompts import Prompt
from rankshift.environments.adapter import Turn
from rankshift.environments.hosted import NoRoom, environment_service
from rankshift.environments.waiting_line import WaitingLine
from rankshift.episodes.group_state import Episode, Stage, Strand
from rankshift.errors import InputError, JobError
from rankshift.schedule.messages import GroupId
from rankshift.storage.code import Code
from rankshift.tools.observations import with_observation
from rankshift.usercode.forks import EnvProcess, EnvProcesses
from rankshift.usercode.helper import DiedError

# The text that follows a prompt can change how its last few tokens are cut.
_SEAM_TOKENS = 4


def _common_start(prompts: list[list[int]]) -> list[int]:
    return list(os.path.commonprefix(prompts))  # noqa: RUF071


def _last_turn(episode: Episode, strand: Strand) -> Turn:
    message = strand.chat[-1]
    return Turn(
        number=strand.turns,
        content=message.get("content") or "",
        reasoning_content=message.get("reasoning_content"),
        is_cut_off=not strand.sample.ended,
        context_tokens=len(episode.prompt_ids) + strand.turn_start,
        tokens=strand.turn_tokens,
    )


class LiveEnvironments:
    """Safe to call from several threads, for different samples."""

    def __init__(
        self,
        config: Config,
        tokenizer: Tokenizer,
        code: Code,
        needs_snapshots: bool,
        on_crowded: Callable[[], object],
    ) -> None:
        """`on_crowded` is called when a sample first has to wait for a server's session."""
        self._config = config
        self._tokenizer = tokenizer
        self._needs_snapshots = needs_snapshots
        self.forks = EnvProcesses(environment_service(config), code)
        self._live: dict[tuple[GroupId, int], EnvProcess] = {}
        self._line = WaitingLine(config, on_crowded)

    def open(self, episode: Episode, version: int, threads: Executor) -> Iterator[Episode]:
        """Reset each sample's environment, and yield the parts of the group as they can begin.

        That is the whole group at once, unless a server has no room for all of it.
        """
        answers = threads.map(partial(self._reset, episode), episode.strands.values())
        prompts: dict[int, Any] = dict(zip(episode.strands, answers, strict=True))
        refused = [number for number, answer in prompts.items() if isinstance(answer, NoRoom)]
        if refused and not self._config.repeats_rollout:
            yield from self._open_in_turn(episode, version, prompts)
            return
        for number in refused:
            prompts[number] = self._reset_when_there_is_room(episode, number, prompts[number])
        self._begin_together(episode, version, prompts)
        yield episode

    def reply(self, episode: Episode, strand: Strand) -> str | None:
        """Return the answer to a turn without a tool call. None ends the episode."""
        turn = _last_turn(episode, strand)
        return self.ask(episode, strand, "reply", turn, seed=strand.turn_seed)

    def ask(self, episode: Episode, strand: Strand, method: str, *arguments: Any, seed: int) -> Any:
        """Call a method of the sample's Environment. Returns None once that is lost."""
        attempt = partial(self._ask_once, episode, strand, method, *arguments, seed=seed)
        answer = attempt()
        return self._line.wait(answer, attempt) if isinstance(answer, NoRoom) else answer

    def finish(self, episode: Episode, strand: Strand) -> None:
        arguments = (_last_turn(episode, strand), self._needs_snapshots)
        outcome = self.ask(episode, strand, "finish", *arguments, seed=strand.turn_seed)
        if outcome:
            strand.own_reward, strand.snapshot = outcome
        self._end(episode, strand)

    def _begin_together(
        self, episode: Episode, version: int, prompts: dict[int, list[int] | None]
    ) -> None:
        """Make what the samples' prompts share the group's prompt."""
        # A sample that is lost already takes one turn, since no other part expects an empty one.
        spare = next(filter(None, prompts.values()), None) or self._without_observation(episode)
        filled = {number: ids or spare for number, ids in prompts.items()}
        episode.prompt_ids = _common_start(list(filled.values()))
        room = self._tokenizer.context - max(map(len, filled.values()))
        episode.max_new_tokens = min(episode.max_new_tokens, room)
        for number, ids in filled.items():
            self._begin(episode, episode.strands[number], ids, version)

    def _open_in_turn(
        self, episode: Episode, version: int, prompts: dict[int, Any]
    ) -> Iterator[Episode]:
        """Yield each sample as it gets a session. Only by ending can it make room for the next."""
        spare = self._without_observation(episode)
        for number in sorted(prompts, key=lambda number: isinstance(prompts[number], NoRoom)):
            strand = episode.strands[number]
            ids = prompts[number]
            if isinstance(ids, NoRoom):
                ids = self._reset_when_there_is_room(episode, number, ids)
            ids = ids or spare
            if not episode.prompt_ids:
                # The others' prompts are not known yet, so the group's ends before reset's text.
                shared = len(_common_start([ids, spare])) - _SEAM_TOKENS
                episode.prompt_ids = ids[: max(1, shared)]
                spare = ids
            if ids[: len(episode.prompt_ids)] != episode.prompt_ids:
                self._lose(episode, strand, "its prompt does not begin as its group's does.")
                ids = spare
            strand.max_new_tokens = min(episode.max_new_tokens, self._tokenizer.context - len(ids))
            self._begin(episode, strand, ids, version)
            yield episode.split_off([number])

    def _begin(self, episode: Episode, strand: Strand, ids: list[int], version: int) -> None:
        strand.read(ids[len(episode.prompt_ids) :], version)
        strand.lead = len(strand.sample.ids)
        strand.stage = Stage.SAMPLING

    def _reset_when_there_is_room(
        self, episode: Episode, number: int, refusal: NoRoom
    ) -> list[int] | None:
        return self._line.wait(refusal, partial(self._reset, episode, episode.strands[number]))

    def _reset(self, episode: Episode, strand: Strand) -> list[int] | NoRoom | None:
        """Start the sample's environment. Returns its prompt's ids, or None if it is lost."""
        self._live[episode.group, strand.seed] = self.forks.start()
        row = episode.entry.row
        observation = self._ask_once(episode, strand, "reset", row, strand.seed, seed=strand.seed)
        if isinstance(observation, NoRoom):
            self._end(episode, strand)
            return observation
        if strand.lost:
            return None
        strand.prompt = self._prompt_with(episode, observation)
        try:
            escaped = self._prompt_with(episode, self._escaped(observation))
            ids = self._tokenizer.encode(escaped, row)
            if len(ids) >= self._tokenizer.context:
                raise InputError("it leaves no room in the model's context.")
        except InputError as error:
            self._lose(episode, strand, f"the model cannot read what reset returned: {error}")
            return None
        return ids

    def _escaped(self, observation: Prompt) -> Prompt:
        """Mark what reset has returned, so that none of it becomes a control token."""
        escape = self._tokenizer.control_tokens.escape
        if isinstance(observation, str):
            return escape(observation)
        return [message | {"content": escape(message["content"])} for message in observation]

    def _prompt_with(self, episode: Episode, observation: Prompt) -> Prompt:
        return with_observation(episode.entry.prompt, observation, self._config.data.system_prompt)

    def _without_observation(self, episode: Episode) -> list[int]:
        return self._tokenizer.encode(self._prompt_with(episode, ""), episode.entry.row)

    def _ask_once(
        self, episode: Episode, strand: Strand, method: str, *arguments: Any, seed: int
    ) -> Any:
        if strand.lost:
            return None
        fork = self._live[episode.group, strand.seed]
        timeout_s = self._config.tools.timeout_seconds
        try:
            return fork.ask(method, *arguments, seed=seed, timeout_s=timeout_s)
        except InputError as error:
            raise JobError(f"tools.environment: {error}") from None
        except (JobError, TimeoutError) as error:
            self._lose(episode, strand, str(error))
            if self.forks.is_closed:
                raise JobError("the job is ending.") from None
            if self._config.repeats_rollout and isinstance(error, DiedError | TimeoutError):
                raise JobError(
                    f"{str(error).rstrip('.')}. A reproducible run cannot leave an episode to the "
                    "clock or the machine: raise tools.timeout_seconds, or set reproducible=replay."
                ) from None
        return None

    def _lose(self, episode: Episode, strand: Strand, cause: str) -> None:
        strand.lost = strand.lost or cause
        self._end(episode, strand)

    def _end(self, episode: Episode, strand: Strand) -> None:
        fork = self._live.pop((episode.group, strand.seed), None)
        if fork:
            self.forks.end(fork)
