"""The environments that live on this rank, which is their samples' home."""

import os
from concurrent.futures import Executor
from functools import partial
from typing import Any

from rankshift.chat.tokenizer import Tokenizer
from rankshift.config import Config
from rankshift.data.prompts import Prompt, text_of
from rankshift.errors import InputError, JobError
from rankshift.rollout.environment import environment_service
from rankshift.rollout.episode import Episode, Stage, Strand
from rankshift.schedule.messages import GroupId
from rankshift.storage.code import Code
from rankshift.usercode.forks import Fork, Forks
from rankshift.usercode.helper import DiedError


def _with_observation(prompt: Prompt, text: str) -> Prompt:
    if isinstance(prompt, str):
        return prompt + text
    return [*prompt[:-1], prompt[-1] | {"content": text_of(prompt[-1]) + text}] if text else prompt


class LiveEnvironments:
    """Safe to call from several threads, for different samples."""

    def __init__(
        self, config: Config, tokenizer: Tokenizer, code: Code, needs_snapshots: bool
    ) -> None:
        self._config, self._tokenizer, self._needs_snapshots = config, tokenizer, needs_snapshots
        self.forks = Forks(environment_service(config), code)
        self._live: dict[tuple[GroupId, int], Fork] = {}

    def open(self, episode: Episode, version: int, threads: Executor) -> None:
        """Reset each sample's own. What their prompts share stays the group's prompt."""
        strands = list(episode.strands.values())
        found = list(threads.map(partial(self._reset, episode), strands))
        # A sample that is lost already takes one turn, since no other part expects an empty one.
        spare = next(filter(None, found), None) or self._tokenizer.encode(
            episode.entry.prompt, episode.entry.row
        )
        prompts = [ids or spare for ids in found]
        episode.prompt_ids = shared = list(os.path.commonprefix(prompts))  # noqa: RUF071
        room = self._tokenizer.context - max(map(len, prompts))
        episode.max_new_tokens = min(episode.max_new_tokens, room)
        for strand, ids in zip(strands, prompts, strict=True):
            strand.read(ids[len(shared) :], version)
            strand.lead, strand.stage = len(strand.sample.ids), Stage.SAMPLING

    def _reset(self, episode: Episode, strand: Strand) -> list[int] | None:
        self._live[episode.group, strand.seed] = self.forks.start()
        text = self.ask(episode, strand, "reset", episode.entry.row, seed=strand.seed)
        strand.prompt = _with_observation(episode.entry.prompt, text or "")
        try:
            escaped = self._tokenizer.control_tokens.escape(text or "")
            prompt = _with_observation(episode.entry.prompt, escaped)
            ids = self._tokenizer.encode(prompt, episode.entry.row)
            if len(ids) >= self._tokenizer.context:
                raise InputError("it leaves no room in the model's context.")
        except InputError as error:
            self._lose(episode, strand, f"the model cannot read what reset returned: {error}")
        return None if strand.lost else ids

    def ask(self, episode: Episode, strand: Strand, method: str, *arguments: Any, seed: int) -> Any:
        """None once the environment is lost."""
        if strand.lost:
            return None
        try:
            fork, timeout_s = (
                self._live[episode.group, strand.seed],
                self._config.tools.timeout_seconds,
            )
            return fork.ask(method, *arguments, seed=seed, timeout_s=timeout_s)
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

    def finish(self, episode: Episode, strand: Strand) -> None:
        outcome = self.ask(episode, strand, "finish", self._needs_snapshots, seed=strand.turn_seed)
        strand.own_reward, strand.snapshot = outcome or (None, None)
        self._end(episode, strand)

    def _lose(self, episode: Episode, strand: Strand, cause: str) -> None:
        strand.lost = strand.lost or cause
        self._end(episode, strand)

    def _end(self, episode: Episode, strand: Strand) -> None:
        if fork := self._live.pop((episode.group, strand.seed), None):
            self.forks.end(fork)
