"""Runs an episode's tools or its rewards, while the rank goes on with other work, in any role."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Thread
from typing import Any

from rankshift.algorithm.presets import Algorithm
from rankshift.chat.format import ChatFormat
from rankshift.comm.failure import Failures
from rankshift.comm.mail import Case, Delivery, Parcel, WorkerMail
from rankshift.config import Config
from rankshift.data.prompts import Message, Prompt
from rankshift.environments.live import LiveEnvironments
from rankshift.episodes.group_state import Episode, Stage, Strand
from rankshift.episodes.tool_use import MOST_WAITING, ToolTurns
from rankshift.errors import JobError
from rankshift.hub.metrics import GroupFacts
from rankshift.processes import allowed_cores
from rankshift.samples import TOKEN_VERSIONS, Group, Sample
from rankshift.schedule.messages import Crowded, Part, Resumed, Tick
from rankshift.scoring.rewards import Scorer, reward_arguments
from rankshift.scoring.scores import Scores
from rankshift.storage.code import Code


class Helpers:
    def __init__(
        self,
        config: Config,
        code: Code,
        chat_format: ChatFormat,
        mail: WorkerMail,
        failures: Failures,
    ) -> None:
        self.algorithm = Algorithm.of(config, code)
        self._config = config
        self._format = chat_format
        tokenizer = chat_format.tokenizer
        self._send, self._failures = mail.send, failures
        is_alive, processes = partial(mail.send, Tick()), config.scoring.processes
        self._scorer = None if config.rollout.replay_from else Scorer(config, code, is_alive)
        self.tools = self._live = self._desk = None
        if self._scorer and config.has_environments:
            needs_snapshots = self._scorer.wants_environments
            on_crowded = partial(mail.send, Crowded())
            self._live = LiveEnvironments(config, tokenizer, code, needs_snapshots, on_crowded)
            self._desk = Thread(target=self._answer_all, args=[mail.calls()], daemon=True)
        if self._scorer and config.tools.has_turns:
            self.tools = ToolTurns(config, chat_format, code, is_alive, self._live)
        # Rewards often wait rather than compute, so a core can serve two.
        self._scoring = ThreadPoolExecutor(
            min(8, 2 * len(allowed_cores())) if processes == "auto" else processes
        )
        self._answering = ThreadPoolExecutor(MOST_WAITING if self._live else config.tools.processes)
        self._is_closed = False

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Answer for this rank's environments, whatever it is busy with, until the hub stops."""
        if self._desk:
            self._desk.start()
        yield
        if self._desk:
            self._desk.join()
        self.close()

    def open(self, episode: Episode, version: int) -> None:
        self._answering.submit(self._guarded, partial(self._open, version=version), episode)

    def answer(self, episode: Episode) -> None:
        self._answering.submit(self._guarded, self._answer, episode)

    def score(self, episode: Episode) -> None:
        self._scoring.submit(self._guarded, self._score, episode)

    def close(self) -> None:
        """Groups that are not scored yet are dropped. It may be called twice."""
        self._is_closed = True
        for pool, threads in ((self.tools, self._answering), (self._scorer, self._scoring)):
            if pool:
                pool.close()
                threads.shutdown(cancel_futures=True)
                pool.close()
        if self._live:
            self._live.forks.close()

    def _answer_all(self, episodes: Iterator[Episode]) -> None:
        with self._failures.end_the_job():
            for episode in episodes:
                self.answer(episode)

    def _guarded(self, work: Callable[[Episode], None], episode: Episode) -> None:
        with self._failures.end_the_job():
            try:
                work(episode)
            except (JobError, RuntimeError):
                if not self._is_closed:
                    raise

    def _open(self, episode: Episode, version: int) -> None:
        assert self.tools
        for opened in self.tools.open(episode, version):
            self._resume(opened)

    def _answer(self, episode: Episode) -> None:
        assert self.tools
        self.tools.answer(episode)
        self._resume(episode)

    def _resume(self, episode: Episode) -> None:
        going_on = Part(episode.group, tuple(episode.at(Stage.SAMPLING)))
        self._send(Parcel(Resumed(going_on, len(episode.at(Stage.DONE))), [episode]))

    def _score(self, episode: Episode) -> None:
        config, tokenizer, began = self._config, self._format.tokenizer, time.perf_counter()
        strands = [episode.strands[number] for number in range(episode.size)]
        samples = [strand.sample for strand in strands]
        version = min(sample.columns[TOKEN_VERSIONS][0] for sample in samples)
        for strand, sample in zip(strands, samples, strict=True):
            if not strand.said:
                strand.said = [self._format.read(sample.ids, episode.prompt_ids)]
            strand.counts.update(
                turns=len(strand.said),
                thinking_tokens=sum(turn.thinking_tokens for turn in strand.said),
                still_thinking=int(strand.said[-1].is_still_thinking),
            )
            sample.text = self._text_of(strand.completion)
            sample.turns = [(own, tokenizer.decode(ids, False)) for own, ids in sample.stretches()]
            if not config.rollout.is_first_done:
                del sample.columns[TOKEN_VERSIONS]
        scores, exchanges = self._rewards(episode, strands)
        scores.give_to(samples)
        group = Group(
            *episode.group[:2], episode.entry.number, version, episode.prompt_ids, samples
        )
        counts = sum((strand.counts for strand in strands), Counter[str]())
        group.prompt = tokenizer.decode(episode.prompt_ids, skip_special=False)
        counts["stripped"] = sum(tokenizer.strips(s.own(s.ids)) for s in samples)
        facts = GroupFacts(scores, counts, time.perf_counter() - began)
        if config.frozen_models:
            self._send(Case(episode.group, group, facts, exchanges))
        else:
            self._send(Delivery.of(episode.group, group, self.algorithm, facts))

    def _text_of(self, completion: Sample) -> str:
        """Only the special tokens that the model has sampled itself stay in it."""
        tokenizer = self._format.tokenizer
        stretches = list(completion.stretches()) or [(True, completion.ids)]
        return "".join(
            tokenizer.text_of(ids) if is_own else tokenizer.decode(ids) for is_own, ids in stretches
        )

    def _rewards(self, episode: Episode, strands: list[Strand]) -> tuple[Scores, list[Any]]:
        """With each sample's prompt and completion. No reward sees a sample that is lost."""
        assert self._scorer
        kept, entry = [strand for strand in strands if not strand.lost], episode.entry
        arguments = reward_arguments(
            entry,
            episode.prompt_column,
            [strand.completion for strand in kept],
            [strand.chat for strand in kept if strand.chat],
            [(strand.prompt or entry.prompt, strand.snapshot) for strand in kept if self._live],
            [strand.said for strand in kept],
        )
        scores = self._scorer.score(arguments, [s.seed for s in kept], episode.progress)
        if name := self._config.tools.environment_name:
            scores.add(name, 1.0, [strand.own_reward for strand in kept])
        scores.insert_lost_episodes([strand.lost for strand in strands])
        return scores, [_exchange(episode, strand) for strand in strands]


def _exchange(episode: Episode, strand: Strand) -> tuple[Prompt, list[Message] | None] | None:
    """What a reward model reads: the prompt, and the completion without its thinking."""
    if strand.lost:
        return None
    prompt = strand.prompt or episode.entry.prompt
    if strand.said[-1].is_still_thinking:
        return prompt, None
    chat = [dict(message) for message in strand.chat or [strand.said[-1].message]]
    for message in chat:
        message.pop("reasoning_content", None)
    return prompt, chat
