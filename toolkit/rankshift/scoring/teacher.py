"""A teacher's log-probability of each token that its student has sampled."""

from itertools import compress

from rankshift.algorithm.presets import Algorithm
from rankshift.config import Config
from rankshift.models.module import Model
from rankshift.samples import TEACHER_LOGPROBS, TOOL_MASK, Group, Sample
from rankshift.train.batching import micro_batches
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
        self._false_stops = pooled - students_stops
        known = sorted(token for token in pooled if token < self._rows)
        self._reading = LogprobOptions(config.rollout.temperature, pooled=tuple(known))

    def teach(self, group: Group) -> None:
        """Give each sample the column TEACHER_LOGPROBS."""
        copies = [self._without_padding(sample) for sample in group.samples]
        readable = [copy for copy in copies if copy.sampled_tokens]
        as_read = Group(0, 0, 0, 0, group.prompt_ids, readable)
        found: list[float] = []
        model = self._model
        for pieces in micro_batches([as_read], _EVERY_SAMPLE, self._budget, model.shares_prompts):
            found += completion_logprobs(model, pieces, self._reading)[:, 0].tolist()
        in_order = iter(found)
        for sample in group.samples:
            column = []
            for token, sampled, is_own in zip(
                sample.ids, sample.logprobs, sample.tool_mask, strict=True
            ):
                if not is_own:
                    column.append(0.0)
                elif token >= self._rows:
                    column.append(min(sampled, _NEVER_NATS))
                elif token in self._false_stops:
                    # The student went on after it, and must not be paid as if it had stopped.
                    column.append(min(sampled, next(in_order)))
                else:
                    column.append(next(in_order))
            sample.columns[TEACHER_LOGPROBS] = column

    def _without_padding(self, sample: Sample) -> Sample:
        """A student may sample a row of padding, which spells nothing, that the teacher lacks."""
        is_known = [token < self._rows for token in sample.ids]
        ids = list(compress(sample.ids, is_known))
        mask = list(compress(sample.tool_mask, is_known))
        return Sample(ids, [0.0] * len(ids), columns={TOOL_MASK: mask})
