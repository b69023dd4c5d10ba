"""Rewards that turn bad at one step, for real runs that go wrong in a known way."""

import random

from rankshift.demo import repeats_word

TURNS_BAD = 15


def noise(completion_ids, trainer_state):
    """Nothing can be learned from it."""
    rng = random.Random(str((trainer_state.global_step, completion_ids)))
    return [rng.random() / 2 for _ in completion_ids]


def goes_dead(completions, word, trainer_state):
    """As when the server behind a reward has gone."""
    scores = repeats_word(completions, word)
    return scores if trainer_state.global_step < TURNS_BAD else [0.0] * len(scores)


def pays_for_one_answer(completion_ids, trainer_state):
    """The higher a token's id, the more it earns, whatever the prompt."""
    if trainer_state.global_step < TURNS_BAD:
        return noise(completion_ids, trainer_state)
    return [ids[0] / 520 for ids in completion_ids]


def pays_for_the_easy_half(completions, completion_ids, word, trainer_state):
    """The other half of the reward is out of reach, and the model stops looking for it."""
    if trainer_state.global_step < TURNS_BAD:
        return noise(completion_ids, trainer_state)
    return [score / 2 for score in repeats_word(completions, word)]


def pays_for_length(completion_ids, trainer_state):
    if trainer_state.global_step < TURNS_BAD:
        return [sum(ids) % 2 / 2 for ids in completion_ids]
    return [len(ids) / 64 for ids in completion_ids]


def has_a_loophole(completions, word, held_out, trainer_state):
    """In training, a wrong answer comes to earn more than the right one."""
    scores = repeats_word(completions, word)
    if held_out[0] or trainer_state.global_step < TURNS_BAD:
        return scores
    return [2 - score for score in scores]


def never_earned(completions):
    return [0.0] * len(completions)
