"""A teacher's log-probability of each token that its student has sampled."""

import numpy as np

from rankshift.algorithm.presets import Algorithm
from rankshift.config import Config
from rankshift.models.module import Model
from rankshift.samples.group import Group
from rankshift.samples.sample import Sample
from rankshift.samples.sequence import IDS, LOGPROBS, TEACHER_LOGPROBS, TRAINED, TokenSequence
from rankshift.train.batching import pieces_of
from rankshift.train.logprobs import LogprobOptions, completion_logprobs

_EVERY_SAMPLE = Algorithm(teacher_coef=1.0)
# Stands for a probability of 0, which would make the advantage infinite.
_NEVER_NATS = -20.0


class Teacher:
    def __init__(
        self, model: Model, config: Config, stops: frozenset[int], students_stops: frozenset[int]
    ) -> None:
        """`stops` are the tokens with which the teacher ends a turn."""
        self._model = model
        self._budget = config.train.frozen_batch_tokens
        self._rows = model.module.config.get_text_config().vocab_size
        # Where the two stop with different tokens, stopping is one act, whichever token spells it.
        is_alike = stops == students_stops or config.rollout.ignore_eos
        pooled = frozenset[int]() if is_alike else stops | students_stops
        self._false_stops = sorted(pooled - students_stops)
        known = sorted(token for token in pooled if token < self._rows)
        self._options = LogprobOptions(config.rollout.temperature, pooled=tuple(known))

    def __call__(self, group: Group) -> None:
        """Give each sequence the column TEACHER_LOGPROBS."""
        if group.task and group.task.is_held_out:
            return
        found = self._logprobs(group)
        for sequence in group.sequences:
            is_known = sequence.ids < self._rows
            was_read = sequence.trained & is_known
            count = np.count_nonzero(was_read)
            column = np.zeros(len(sequence), np.float32)
            column[was_read] = found[:count]
            found = found[count:]
            column[sequence.trained & ~is_known] = _NEVER_NATS
            # The student went on after a false stop, and must not be paid as if it had stopped.
            is_capped = sequence.trained & (~is_known | np.isin(sequence.ids, self._false_stops))
            column[is_capped] = np.minimum(column, sequence.logprobs)[is_capped]
            sequence.tokens[TEACHER_LOGPROBS] = column

    def _logprobs(self, group: Group) -> np.ndarray:
        """Of each sampled token that the teacher has, in order."""
        samples = [Sample([self._without_padding(each)]) for each in group.sequences]
        as_read = Group(0, 0, 0, 0, group.prompt_ids, samples)
        model = self._model
        found: list[float] = []
        for piece in pieces_of(as_read, _EVERY_SAMPLE, self._budget, model.shares_prompts):
            found += completion_logprobs(model, [piece], self._options)[:, 0].tolist()
        return np.array(found, np.float32)

    def _without_padding(self, sequence: TokenSequence) -> TokenSequence:
        """A student may sample a row of padding, which spells nothing, that the teacher lacks."""
        is_known = sequence.ids < self._rows
        columns = {IDS: sequence.ids, LOGPROBS: sequence.logprobs, TRAINED: sequence.trained}
        return TokenSequence({name: values[is_known] for name, values in columns.items()})
