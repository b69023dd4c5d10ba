"""Builds the scorers that run a frozen model: reward models, and a teacher."""

from functools import partial

import torch

from rankshift.chat.tokenizer import Tokenizer
from rankshift.config import TEACHER, Config
from rankshift.config.views import TASK_KEYS, build_for_sets
from rankshift.models.files import ModelFiles
from rankshift.models.module import Model
from rankshift.samples.group import Group
from rankshift.scoring.reward_model import RewardModel
from rankshift.scoring.scorer import Scorer
from rankshift.scoring.teacher import Teacher


def device_scorers(
    config: Config, models: dict[str, Model], files: dict[str, ModelFiles], student: Tokenizer
) -> dict[str, list[Scorer]]:
    """List each set's, by its key. `models` and `files` have the keys of `config.frozen_models`."""
    keys = {model: key for key, model in config.frozen_models.items() if key != TEACHER}
    for_all: list[Scorer] = []
    if TEACHER in models:
        stops = Tokenizer(files[TEACHER], config).eos_ids
        teacher = Teacher(models[TEACHER], config, stops, student.eos_ids)
        for_all.append(partial(_run, teacher, models[TEACHER], config.repeats_rollout))

    def build(_: str, view: Config) -> list[Scorer]:
        scorers: list[Scorer] = []
        for name, reward in view.named_rewards.items():
            if reward.model in keys:
                key = keys[reward.model]
                scorer = RewardModel(name, models[key], files[key], view)
                scorers.append(partial(_run, scorer, models[key], config.repeats_rollout))
        return scorers + for_all

    return build_for_sets(config, TASK_KEYS, build)


def _run(scorer: Scorer, model: Model, same_bits: bool, group: Group) -> None:
    with torch.no_grad(), model.device.same_bits(same_bits):
        scorer(group)
