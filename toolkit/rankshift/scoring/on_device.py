"""The frozen models, run over a group: rewards add scores, and a teacher adds a column."""

import torch

from rankshift.algorithm.presets import Algorithm
from rankshift.chat.tokenizer import Tokenizer
from rankshift.comm.mail import Case, Delivery
from rankshift.config import TEACHER, Config
from rankshift.hub.start import Inputs
from rankshift.models.module import Model
from rankshift.schedule.messages import Kind
from rankshift.scoring.reward_model import RewardModel
from rankshift.scoring.teacher import Teacher


class Judges:
    def __init__(self, config: Config, inputs: Inputs, models: dict[str, Model]) -> None:
        self._config = config
        self._models = models
        self._algorithm = Algorithm.of(config, inputs.code)
        self._reward_models = {
            name: RewardModel(name, model, inputs.frozen[name], config)
            for name, model in models.items()
            if name != TEACHER
        }
        if TEACHER in models:
            stops = Tokenizer(inputs.frozen[TEACHER], config).eos_ids
            students_stops = Tokenizer(inputs.model, config).eos_ids
            self._teacher = Teacher(models[TEACHER], config, stops, students_stops)

    @torch.no_grad()
    def run(self, case: Case) -> Delivery:
        scores = case.facts.scores
        for name, model in self._models.items():
            with model.device.same_bits(self._config.repeats_rollout):
                if name != TEACHER:
                    self._reward_models[name].add_to(scores, case.exchanges)
                elif case.name.kind is Kind.TRAINING:
                    self._teacher.teach(case.group)
        scores.give_to(case.group.samples)
        return Delivery.of(case.name, case.group, self._algorithm, case.facts)
