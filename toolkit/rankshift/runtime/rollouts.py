"""A group's way through a rank: from its row to the engine, the rewards and the buffer."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median_low

from rankshift.config import Config
from rankshift.errors import JobError
from rankshift.models.tokenizer import Tokenizer
from rankshift.processes import allowed_cores
from rankshift.rollout.engine import Request, RolloutEngine, sample_seeds
from rankshift.rollout.scoring import Scorer, reward_arguments
from rankshift.runtime.failure import Failures
from rankshift.runtime.mail import Delivery
from rankshift.runtime.preflight import Inputs
from rankshift.schedule.messages import GroupId, Scored
from rankshift.storage import trajectories
from rankshift.storage.prompts import Prompts, Row
from rankshift.storage.trajectories import Group, Sample
from rankshift.train.batching import train_tokens


@dataclass(frozen=True)
class _Started:
    request: Request
    row_number: int
    row: Row
    version: int


class Rollouts:
    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        tokenizer: Tokenizer,
        engine: RolloutEngine,
        deliver: Callable[[Delivery], None],
        failures: Failures,
    ) -> None:
        self.engine = engine
        self._config, self._tokenizer = config, tokenizer
        self._deliver, self._failures = deliver, failures
        self._prompts = Prompts(config.data, inputs.prompts, config.seed)
        self._started: dict[GroupId, _Started] = {}
        self._scorer = Scorer(config, inputs.code)
        processes = config.scoring.processes
        # Rewards often wait rather than compute, so a core can serve two.
        self._pool = ThreadPoolExecutor(
            min(8, 2 * len(allowed_cores())) if processes == "auto" else processes
        )

    def warm_up(self) -> list[dict[str, float]]:
        """Decode a few throwaway tokens, and return what a small and a large decode step cost.

        A run may only ever decode batches of one size. These two let the simulator tell a step's
        fixed cost from a row's.
        """
        rollout, probes = self._config.rollout, []
        large = min(rollout.max_groups, rollout.prompts_per_step) * rollout.samples_per_prompt
        for size in (large, 2):
            self.engine.add(Request(GroupId(0, 0), [0], list(range(size)), max_new_tokens=6))
            steps = []
            while self.engine.is_busy:
                began = time.perf_counter()
                if rows := self.engine.step().decode_rows:
                    steps.append((time.perf_counter() - began, rows))
            if steps:
                probes.append(dict(zip(("seconds", "rows"), median_low(steps), strict=True)))
        return probes

    def start(self, groups: Iterable[GroupId], version: int) -> None:
        config = self._config
        for group in groups:
            place = group.step * config.rollout.prompts_per_step + group.position
            row_number = self._prompts.row_at(place)
            row = self._prompts.read(row_number)
            ids = self._tokenizer.encode(row[config.data.prompt_column])
            limit = row.get("max_new_tokens") or config.rollout.max_new_tokens
            seeds = sample_seeds(config.seed, group, config.rollout.samples_per_prompt)
            request = Request(group, ids, seeds, min(limit, self._tokenizer.context - len(ids)))
            self._started[group] = _Started(request, row_number, row, version)
            self.engine.add(request)

    def score(self, group: GroupId, samples: list[Sample]) -> None:
        """Score a finished group and put it in the buffer, while the rank goes on with its work."""
        for sample in samples:
            sample.text = self._tokenizer.decode(sample.ids)
        self._pool.submit(self._score, self._started.pop(group), samples)

    def close(self) -> None:
        """Groups that are not scored yet are dropped. It may be called twice."""
        self._scorer.close()
        self._pool.shutdown(cancel_futures=True)
        self._scorer.close()
        self._prompts.close()

    def _score(self, started: _Started, samples: list[Sample]) -> None:
        with self._failures.end_the_job():
            request = started.request
            arguments = reward_arguments(started.row, self._config.data.prompt_column, samples)
            began = time.perf_counter()
            try:
                scores = self._scorer.score(arguments, request.seeds)
            except JobError:
                if self._scorer.is_closed:
                    return
                raise
            seconds = time.perf_counter() - began
            for sample, reward in zip(samples, scores.rewards, strict=True):
                sample.reward = reward
            step, position = request.group
            group = Group(
                step, position, started.row_number, started.version, request.prompt_ids, samples
            )
            event = Scored(request.group, sum(len(s.ids) for s in samples), train_tokens(group))
            self._deliver(Delivery(event, trajectories.encode([group]), scores.timeouts, seconds))
