"""An episode of the user's, which `rollout.episode` names."""

import inspect

from rankshift.episodes.sampler import Sampler
from rankshift.errors import InputError, JobError
from rankshift.samples.sample import Sample
from rankshift.samples.task import Task
from rankshift.storage.code import Code
from rankshift.usercode.functions import blamed_on, find


class OwnEpisode:
    def __init__(self, path: str, code: Code) -> None:
        self._path = path
        self._function = find(path, code, "rollout.episode").call

    def check(self) -> None:
        """Refuse a function that cannot be an episode. A helper process calls this."""
        try:
            inspect.signature(self._function).bind("task", "sampler", "seed")
            is_episode = inspect.iscoroutinefunction(self._function)
        except TypeError:
            is_episode = False
        if not is_episode:
            raise InputError(
                f"rollout.episode: write {self._path} as `async def f(task, sampler, seed)`."
            )

    async def __call__(self, task: Task, sampler: Sampler, seed: int) -> Sample:
        with blamed_on(f"the episode {self._path}"):
            sample = await self._function(task, sampler, seed)
        if not (isinstance(sample, Sample) and sample.transcript):
            raise JobError(
                f"the episode {self._path} must return its chat's to_sample(). It returned "
                f"{sample!r:.80}."
            )
        return sample
