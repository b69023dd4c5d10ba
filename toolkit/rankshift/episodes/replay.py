"""The episode of a replay: it samples nothing, and returns what another run has stored."""

from dataclasses import replace
from functools import cache, lru_cache

from rankshift.episodes.sampler import Sampler
from rankshift.samples.sample import Sample
from rankshift.samples.sequence import VERSION, TokenSequence
from rankshift.samples.task import Task
from rankshift.storage import archives
from rankshift.storage.run_folder import RunFolder


class Replay:
    def __init__(self, source: RunFolder) -> None:
        self._list_groups = lru_cache(2)(lambda step: archives.list_groups(source.archive(step)))
        # A replay has no lag, so it needs the files of one step at a time.
        self._reader_for = lru_cache(1)(lambda step: cache(archives.read_file))

    async def __call__(self, task: Task, sampler: Sampler, seed: int) -> Sample:
        """Here a sample's seed is its number."""
        path = self._list_groups(task.step)[task.position].file
        group = self._reader_for(task.step)(path)[task.position]
        sample = group.samples[seed]
        sequences = []
        for stored in sample.sequences:
            own = TokenSequence(stored.tokens | {VERSION: group.versions_of(stored)})
            sequences.append(TokenSequence.join([TokenSequence.given(group.prompt_ids), own]))
        return replace(sample, sequences=sequences, images=group.images)
