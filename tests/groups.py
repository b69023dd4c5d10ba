"""Samples and groups made by hand, for tests that need no job."""

from contextlib import closing
from dataclasses import replace

import numpy as np

from rankshift.chat.reader import Reader
from rankshift.chat.thinking import THINK
from rankshift.samples.group import Group
from rankshift.samples.sample import Sample, Transcript
from rankshift.samples.sequence import TRAINED, VERSION, TokenSequence
from rankshift.samples.task import ONE_TURN, Task
from rankshift.scoring.rewards import RewardFunctions
from rankshift.train.batching import pieces_of


def sample_of(ids, logprobs=None, ended=False, trained=None, **others):
    sequence = TokenSequence.sampled(ids, np.zeros(len(ids)) if logprobs is None else logprobs)
    if trained is not None:
        sequence.tokens[TRAINED] = np.array(trained, bool)
    return Sample([sequence], ended, **others)


def group_of(prompt_ids, samples):
    return Group(0, 0, 0, 0, np.array(prompt_ids, np.int32), samples)


def ids_of(sample):
    (sequence,) = sample.sequences
    return sequence.ids.tolist()


def answer(text, ids=(0,), turn=None, prompt="?"):
    """A sample of one turn, as its scorers get it."""
    turn = turn or Reader([THINK]).read(text)
    sample = sample_of(ids, text=text)
    sample.transcript = Transcript(prompt, sample.sequences[0], [turn], [turn.message])
    return sample


def unscored(samples, row=None, prompt="?", **others):
    task = Task(ONE_TURN, 0, 0, 0, list(range(len(samples))), row or {}, prompt)
    return replace(group_of([0], samples), task=replace(task, **others))


def scored(config, group):
    """The group after the config's reward functions."""
    with closing(RewardFunctions(config, {}, list)) as functions:
        functions(group)
    group.settle_rewards()
    return group


def rewards_of(group):
    return [sample.reward for sample in group.samples]


def scores_of(group):
    """Each reward's own, by its name."""
    return {name: [each.scores[name] for each in group.samples] for name in group.samples[0].scores}


class ScriptedSampler:
    """Answers each request with the next of these texts, and keeps the contexts."""

    def __init__(self, chat_format, texts):
        self.format = chat_format
        self.contexts = []
        self._texts = iter(texts)

    async def generate(self, context, params, seed):
        self.contexts.append(context.ids.tolist())
        ids = self.format.tokenizer.encode_rendered(next(self._texts))[: params.max_tokens]
        turn = TokenSequence.sampled(ids, [-1.0] * len(ids), ids[-1] in self.format.stop_ids)
        turn.tokens[VERSION] = np.zeros(len(ids), np.int32)
        return turn


def micro_batches(groups, algorithm, budget, is_packed=True):
    """The groups' pieces, with as many together as fit the budget and the model's path."""
    batches = []
    for group in groups:
        for piece in pieces_of(group, algorithm, budget, is_packed):
            grown = [*batches[-1], piece] if batches and is_packed else None
            if grown and sum(each.tokens() for each in grown) <= budget:
                batches[-1] = grown
            else:
                batches.append([piece])
    return batches
