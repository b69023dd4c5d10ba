"""The episode of an agent: the user's program runs to its end, and calls the model as it likes."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from rankshift.agents.live import LiveAgents
from rankshift.agents.runs import AgentFailedError, Scores
from rankshift.agents.tree import to_sample
from rankshift.config import Config
from rankshift.episodes.agent_calls import AgentCalls
from rankshift.episodes.sampler import Sampler
from rankshift.errors import JobError
from rankshift.samples.sample import Sample
from rankshift.samples.task import Task


class AgentEpisode:
    def __init__(self, config: Config, agents: LiveAgents, on_lost: Callable[[], object]) -> None:
        self._settings = config.agent
        self._same_bits = config.repeats_rollout
        self._must_score = not (config.named_rewards or config.train.teacher)
        self._agents = agents
        self._on_lost = on_lost

    async def __call__(self, task: Task, sampler: Sampler, seed: int) -> Sample:
        changed = asyncio.Event()
        calls = AgentCalls(task, sampler, seed, self._settings.max_calls, changed.set)
        scores: Scores = {}
        cause = None
        try:
            async with self._agents.start(task, seed, calls) as running:
                running.add_done_callback(lambda _: changed.set())
                scores = await self._watch(running, calls, changed)
        except AgentFailedError as error:
            cause = str(error)
            self._check_is_repeatable(cause if error.is_by_chance else None)
        if calls.under_way:
            self._check_is_repeatable("the agent has ended with a call under way")
        await calls.finish()
        if calls.failure:
            raise calls.failure
        sample = to_sample(calls.answered, task.prompt, self._same_bits)
        for name, score in scores.items():
            sample.add_score(name, score)
        if self._must_score and sample.reward is None:
            cause = cause or "the agent has returned no score, and the run has no rewards."
        if cause:
            sample.lose(cause)
            sample.counts["lost_episodes"] = 1
            self._on_lost()
        return sample

    async def _watch(
        self, running: asyncio.Future[Scores], calls: AgentCalls, changed: asyncio.Event
    ) -> Scores:
        """Wait for an agent's scores. The time that it waits for the model is not its own."""
        limit_s = self._settings.timeout_seconds
        while True:
            if calls.failure:
                raise calls.failure
            if calls.is_over_budget:
                most = self._settings.max_calls
                raise AgentFailedError(f"the agent made more than agent.max_calls, {most}.")
            if running.done():
                return running.result()
            changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(None if calls.under_way else limit_s):
                    await changed.wait()
            if not changed.is_set():
                cause = f"the agent made no call for agent.timeout_seconds, {limit_s:g} s."
                raise AgentFailedError(cause, is_by_chance=True)

    def _check_is_repeatable(self, cause: str | None) -> None:
        if cause and self._same_bits:
            raise JobError(
                f"{cause.rstrip('.')}. A reproducible run cannot leave an episode to the clock or "
                "the machine. Mend the agent, or set reproducible=replay."
            )
