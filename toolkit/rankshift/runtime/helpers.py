"""Runs an episode's tools or its rewards, while the rank goes on with other work, in any role."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from rankshift.algorithm.presets import Algorithm
from rankshift.config import Config
from rankshift.errors import JobError
from rankshift.models.tokenizer import Tokenizer
from rankshift.processes import allowed_cores
from rankshift.record.metrics import GroupFacts
from rankshift.rewards.scoring import Scorer, reward_arguments
from rankshift.rollout.episode import Episode, Stage
from rankshift.rollout.tool_turns import ToolTurns
from rankshift.runtime.failure import Failures
from rankshift.runtime.mail import Delivery, Parcel, Report
from rankshift.samples import TOKEN_VERSIONS, Group
from rankshift.schedule.messages import Part, Resumed, Tick
from rankshift.storage.code import Code


class Helpers:
    def __init__(
        self,
        config: Config,
        code: Code,
        tokenizer: Tokenizer,
        send: Callable[[Report], None],
        failures: Failures,
    ) -> None:
        self.algorithm = Algorithm.of(config, code)
        self._config, self._tokenizer = config, tokenizer
        self._send, self._failures = send, failures
        is_alive, processes = partial(send, Tick()), config.scoring.processes
        self._scorer = None if config.rollout.replay_from else Scorer(config, code, is_alive)
        has_tools = config.tools.functions and not config.rollout.replay_from
        self.tools = ToolTurns(config, tokenizer, code, is_alive) if has_tools else None
        # Rewards often wait rather than compute, so a core can serve two.
        self._scoring = ThreadPoolExecutor(
            min(8, 2 * len(allowed_cores())) if processes == "auto" else processes
        )
        self._answering = ThreadPoolExecutor(config.tools.processes)
        self._is_closed = False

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

    def _guarded(self, work: Callable[[Episode], None], episode: Episode) -> None:
        with self._failures.end_the_job():
            try:
                work(episode)
            except (JobError, RuntimeError):
                if not self._is_closed:
                    raise

    def _answer(self, episode: Episode) -> None:
        assert self.tools
        self.tools.answer(episode)
        going_on = Part(episode.group, tuple(episode.at(Stage.SAMPLING)))
        self._send(Parcel(Resumed(going_on, len(episode.at(Stage.DONE))), [episode]))

    def _score(self, episode: Episode) -> None:
        assert self._scorer
        config, began = self._config, time.perf_counter()
        strands = [episode.strands[number] for number in range(episode.size)]
        samples, chats = [s.sample for s in strands], [s.chat for s in strands if s.chat]
        version = min(sample.columns[TOKEN_VERSIONS][0] for sample in samples)
        for sample in samples:
            sample.text = self._tokenizer.text_of(sample.ids)
            if not config.rollout.is_first_done:
                del sample.columns[TOKEN_VERSIONS]
        arguments = reward_arguments(episode.entry, episode.prompt_column, samples, chats)
        scores = self._scorer.score(arguments, [s.seed for s in strands], episode.progress)
        for number, sample in enumerate(samples):
            sample.reward = scores.rewards[number]
            sample.scores = {name: each[number] for name, each in scores.by_name.items()}
        group = Group(
            *episode.group[:2], episode.entry.number, version, episode.prompt_ids, samples
        )
        counts = sum((strand.counts for strand in strands), Counter[str]())
        group.prompt = self._tokenizer.decode(episode.prompt_ids, skip_special=False)
        counts["stripped"] = sum(self._tokenizer.strips(s.own(s.ids)) for s in samples)
        facts = GroupFacts(scores, counts, time.perf_counter() - began)
        self._send(Delivery.of(episode.group, group, self.algorithm, facts))
