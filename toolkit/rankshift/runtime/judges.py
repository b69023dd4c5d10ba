"""The frozen models, run over a group: rewards add scores, and a teacher adds a column."""

import math

import torch

from rankshift.algorithm.presets import Algorithm
from rankshift.config import TEACHER, Config
from rankshift.errors import JobError
from rankshift.models.module import Model
from rankshift.rewards.model import Reader, scores_by
from rankshift.runtime.mail import Case, Delivery
from rankshift.runtime.start import Inputs
from rankshift.samples import TEACHER_LOGPROBS, TOOL_MASK, Group
from rankshift.schedule.messages import Kind
from rankshift.train.batching import micro_batches
from rankshift.train.logprobs import Reading, completion_logprobs

_EVERY_SAMPLE = Algorithm(teacher_coef=1.0)


class Judges:
    def __init__(self, config: Config, inputs: Inputs, models: dict[str, Model]) -> None:
        self._config, self._models = config, models
        self._algorithm = Algorithm.of(config, inputs.code)
        self._readers = {n: Reader(inputs.frozen[n], config) for n in models if n != TEACHER}

    @torch.no_grad()
    def run(self, case: Case) -> Delivery:
        config, scores = self._config, case.facts.scores
        for name, model in self._models.items():
            with model.device.same_bits(config.repeats_rollout):
                if name != TEACHER:
                    found = scores_by(
                        model, self._readers[name], case.exchanges, config.train.frozen_batch_tokens
                    )
                    if not all(map(math.isfinite, filter(None, found))):
                        raise JobError(f"the reward model {name} gave a score that is not finite.")
                    scores.add(name, config.named_rewards[name].weight, found)
                elif case.name.kind is Kind.TRAINING:
                    self._teach(model, case.group)
        scores.give_to(case.group.samples)
        return Delivery.of(case.name, case.group, self._algorithm, case.facts)

    def _teach(self, teacher: Model, group: Group) -> None:
        budget, reading = (
            self._config.train.frozen_batch_tokens,
            Reading(self._config.rollout.temperature),
        )
        for pieces in micro_batches([group], _EVERY_SAMPLE, budget, teacher.shares_prompts):
            found = iter(completion_logprobs(teacher, pieces, reading)[:, 0].tolist())
            for sample in (sample for piece in pieces for sample in piece.samples):
                mask = sample.columns.get(TOOL_MASK, [1] * len(sample.ids))
                sample.columns[TEACHER_LOGPROBS] = [next(found) if own else 0.0 for own in mask]
