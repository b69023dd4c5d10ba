"""A group's way through a rank: to the engine, and from there to its tools or its rewards."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from statistics import median_low

from rankshift.algorithm.presets import Algorithm
from rankshift.config import Config
from rankshift.errors import JobError
from rankshift.models.tokenizer import Tokenizer
from rankshift.processes import allowed_cores
from rankshift.record.metrics import GroupFacts
from rankshift.rewards.scoring import Scorer, reward_arguments
from rankshift.rollout.engine import Key, Request, RolloutEngine
from rankshift.rollout.episode import Episode
from rankshift.rollout.tool_turns import ToolTurns
from rankshift.runtime.failure import Failures
from rankshift.runtime.mail import Delivery, Report
from rankshift.samples import Group, Sample
from rankshift.schedule.messages import GroupId, Kind, Scored, Tick
from rankshift.storage import trajectories
from rankshift.storage.code import Code
from rankshift.train.batching import train_tokens


@dataclass
class _Turn:
    episode: Episode
    unfinished: int
    """Requests that are still in the engine."""
    new_ids: dict[int, list[int]] = field(default_factory=dict)


class Rollouts:
    def __init__(
        self,
        config: Config,
        code: Code,
        tokenizer: Tokenizer,
        engine: RolloutEngine,
        send: Callable[[Report], None],
        failures: Failures,
    ) -> None:
        self.engine, self.algorithm = engine, Algorithm.of(config, code)
        self._config, self._tokenizer = config, tokenizer
        self._send, self._failures = send, failures
        self._turns: dict[GroupId, _Turn] = {}
        is_alive = partial(send, Tick())
        self._scorer, has_tools = Scorer(config, code, is_alive), config.tools.functions
        self._tools = ToolTurns(config, tokenizer, code, is_alive) if has_tools else None
        processes = config.scoring.processes
        # Rewards often wait rather than compute, so a core can serve two.
        self._scoring = ThreadPoolExecutor(
            min(8, 2 * len(allowed_cores())) if processes == "auto" else processes
        )
        self._answering = ThreadPoolExecutor(config.tools.processes)
        self._is_closed = False

    def warm_up(self, burst: int) -> list[dict[str, float]]:
        """Decode a few throwaway tokens, and return what a small and a large decode step cost.

        A run may only ever decode batches of one size. These two let the simulator tell a step's
        fixed cost from a row's.
        """
        rollout, probes = self._config.rollout, []
        large = min(rollout.max_groups, rollout.prompts_per_step) * rollout.samples_per_prompt
        tokens = min(max(6, 1 + 3 * burst), self._tokenizer.context - 1)
        for size in (large, 2):
            self.engine.add(Request(GroupId(0, 0), [0], list(range(size)), tokens))
            steps = []
            while self.engine.is_busy:
                began = time.perf_counter()
                *_, count, rows = self.engine.step()
                if count:
                    steps.append(((time.perf_counter() - began) / count, rows / count))
            if steps:
                probes.append(dict(zip(("seconds", "rows"), median_low(steps), strict=True)))
        return probes

    def start(self, episodes: Iterable[Episode], version: int) -> None:
        """Give the engine each one's next turn."""
        for episode in episodes:
            if not episode.turns:
                episode.version = version
                episode.prompt_ids = self._tokenizer.encode(episode.entry.prompt)
                episode.max_new_tokens = min(
                    episode.entry.max_new_tokens or self._config.rollout.max_new_tokens,
                    self._tokenizer.context - len(episode.prompt_ids),
                )
            requests = episode.requests()
            self._turns[episode.group] = _Turn(episode, len(requests))
            for request in requests:
                self.engine.add(request)

    def collect(self, finished: dict[Key, list[Sample]]) -> list[Episode]:
        """Take what the engine has finished, and return the episodes whose turn has ended."""
        ended = []
        for key, samples in finished.items():
            turn = self._turns[key[0]]
            turn.new_ids |= turn.episode.take(key, samples)
            turn.unfinished -= 1
            if not turn.unfinished:
                ended.append(episode := self._turns.pop(key[0]).episode)
                episode.turns += 1
                if self._tools:
                    self._tools.read(episode, turn.new_ids)
        return ended

    def pass_on(self, episode: Episode) -> None:
        """Run its tools or its rewards, while the rank goes on with other work, in any role."""
        if episode.going_on:
            self._answering.submit(self._guarded, self._answer, episode)
        else:
            self._scoring.submit(self._guarded, self._score, episode)

    def close(self) -> None:
        """Groups that are not scored yet are dropped. It may be called twice."""
        self._is_closed = True
        if self._tools:
            self._tools.close()
        self._answering.shutdown(cancel_futures=True)
        self._scorer.close()
        self._scoring.shutdown(cancel_futures=True)
        self._scorer.close()

    def _guarded(self, work: Callable[[Episode], None], episode: Episode) -> None:
        with self._failures.end_the_job():
            try:
                work(episode)
            except (JobError, RuntimeError):
                if not self._is_closed:
                    raise

    def _answer(self, episode: Episode) -> None:
        assert self._tools
        self._tools.answer(episode)
        if episode.going_on:
            self._send(episode)
        else:
            self.pass_on(episode)

    def _score(self, episode: Episode) -> None:
        entry, samples, began = episode.entry, episode.samples, time.perf_counter()
        for sample in samples:
            sample.text = self._tokenizer.decode(sample.ids)
        arguments = reward_arguments(entry, self._config.data.prompt_column, samples, episode.chats)
        scores = self._scorer.score(arguments, episode.seeds, episode.progress)
        for sample, reward in zip(samples, scores.rewards, strict=True):
            sample.reward = reward
        step, position, kind = episode.group
        # An evaluation is filed under the version that it measures.
        step = step if kind is Kind.TRAINING else episode.version
        group = Group(step, position, entry.number, episode.version, episode.prompt_ids, samples)
        event = Scored(episode.group, 0, 0)
        if kind is Kind.TRAINING:
            work = self.algorithm.divisor(group), train_tokens(group, self.algorithm)
            event = Scored(episode.group, *work)
        facts = GroupFacts(scores, episode.tools, time.perf_counter() - began)
        self._send(Delivery(event, trajectories.encode([group]), facts))
