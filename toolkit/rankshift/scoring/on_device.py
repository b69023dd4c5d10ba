"""Builds the scorers that run a frozen model: reward models, and a teacher."""

from functools import partial

import torch

from rankshift.chat.tokenizer import Tokenizer
from rankshift.config import TEACHER, Config
from rankshift.models.files import ModelFiles
from rankshift.models.module import Model
from rankshift.samples.group import Group
from rankshift.scoring.reward_model import RewardModel
from rankshift.scoring.scorer import Scorer
from rankshift.scoring.teacher import Teacher


def device_scorers(
    config: Config, models: dict[str, Model], files: dict[str, ModelFiles], student: Tokenizer
) -> list[Scorer]:
    """`models` and `files` have the keys of `config.frozen_models`."""
    scorers: list[Scorer] = []
    for name, model in models.items():
        scorer: Scorer
        if name == TEACHER:
            scorer = Teacher(model, config, Tokenizer(files[name], config).eos_ids, student.eos_ids)
        else:
            scorer = RewardModel(name, model, files[name], config)
        scorers.append(partial(_run, scorer, model, config.repeats_rollout))
    return scorers


def _run(scorer: Scorer, model: Model, same_bits: bool, group: Group) -> None:
    with torch.no_grad(), model.device.same_bits(same_bits):
        scorer(group)
