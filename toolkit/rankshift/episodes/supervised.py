"""The episode of supervised training: it samples nothing, and returns what its row says."""

import numpy as np

from rankshift.chat.demonstrations import Demonstrations
from rankshift.data.supervised import completion_of
from rankshift.episodes.sampler import Sampler
from rankshift.samples.sample import Sample
from rankshift.samples.sequence import VERSION
from rankshift.samples.task import Task


class Supervised:
    def __init__(self) -> None:
        self._rows: Demonstrations | None = None

    async def __call__(self, task: Task, sampler: Sampler, seed: int) -> Sample:
        tokenizer = sampler.format.tokenizer
        self._rows = self._rows or Demonstrations(tokenizer)
        completion = completion_of(task.row, task.completion_column)
        contexts = self._rows.render(task.prompt, completion, task.row)
        sequences = [context.encode(tokenizer) for context in contexts]
        for sequence in sequences:
            sequence.tokens[VERSION] = np.full(len(sequence), task.step, np.int32)
        said = [text for context in contexts for text in context.said]
        return Sample(sequences, ended=True, text="".join(said))
