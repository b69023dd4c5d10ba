"""Drives the engines and the trainer in the test's own process."""

import random
from dataclasses import replace

import pytest
import torch

import reference
import tiny
from groups import group_of, ids_of, micro_batches
from rankshift.algorithm.presets import Algorithm
from rankshift.comm.shard_group import ShardGroup
from rankshift.config import RolloutConfig
from rankshift.device import Device
from rankshift.engines.engine import Request
from rankshift.engines.torch_engine import TorchEngine
from rankshift.models.files import locate
from rankshift.models.module import Model
from rankshift.models.weights import Weights
from rankshift.samples.sample import Sample
from rankshift.samples.task import sample_seeds
from rankshift.schedule.messages import GroupId
from rankshift.train.cut import Pass
from rankshift.train.setup import TrainingSetup
from rankshift.train.trainer import Trainer


def load(folder, dtype=torch.float32):
    model = Model(locate(str(folder)), dtype, Device())
    flat = torch.zeros(model.layout.elements, dtype=dtype)
    model.read_pretrained(slice(0, len(flat)), flat)
    model.load(Weights(0, flat, model.layout))
    return model


class GroupTrainer(Trainer):
    """A rank on its own, which is given whole groups and fills its own seats."""

    def accumulate(self, groups, first=None):
        model, budget = self._model, self._config.train.micro_batch_tokens
        algorithm = Algorithm.of(self._config)
        batches = micro_batches(groups, algorithm, budget, model.shares_prompts)
        super().accumulate([Pass(pieces) for pieces in batches], first)


def make_trainer(model, config, reference=None):
    mode = config.train.activation_checkpointing
    fraction = config.offload.host_sum_fraction
    setup = TrainingSetup(
        activation_checkpointing=False if mode == "auto" else mode,
        host_sum_fraction=0.0 if fraction == "auto" else fraction,
    )
    trainer = GroupTrainer(model, config, {}, setup, reference, ShardGroup())
    trainer.load(model._loaded)
    return trainer


def as_text(ids):
    return "".join(chr(0x100 + token) for token in ids)


def make_engine(model, temperature=1.0, ends=tiny.EOS_IDS):
    return TorchEngine(
        model, RolloutConfig(temperature=temperature), frozenset(ends), decode=as_text
    )


def request(position, prompt_length, samples=4, limit=45):
    rng, group = random.Random(position), GroupId(0, position)
    prompt = [rng.randrange(3, 200) for _ in range(prompt_length)]
    return Request(group, prompt, sample_seeds(0, group[:2], samples), limit)


def generate(engine, requests, steps_apart=0):
    finished = {}
    for each in requests:
        engine.add(each)
        for _ in range(steps_apart):
            finished |= engine.step().finished if engine.is_busy else {}
    while engine.is_busy:
        finished |= engine.step().finished
    groups = []
    for each in requests:
        completions = [finished[each.key, number] for number in range(len(each.seeds))]
        samples = [Sample([one.as_sequence()], one.ended) for one in completions]
        groups.append(group_of(each.prompt_ids, samples))
    return groups


def check_stop_texts(engine):
    """A sample with a stop text is the start of the one without, and its neighbours go on."""
    asked = request(0, 5, samples=24)
    free = [ids_of(sample) for sample in generate(engine, [asked])[0].samples]
    longest = max(free, key=len)
    stop = as_text(longest[6:9])
    stopped = generate(engine, [replace(asked, stop=(stop,))])[0].samples
    assert len(longest) > 16
    for whole, sample in zip(free, stopped, strict=True):
        assert ids_of(sample) == (whole[:16] if whole is longest else whole)


def plain(group):
    return [
        {
            "prompt_ids": group.prompt_ids.tolist(),
            "completion_ids": ids_of(sample),
            "logprobs": sample.sequences[0].logprobs.tolist(),
            "reward": sample.reward,
            "ended": sample.ended,
        }
        for sample in group.samples
    ]


def gradient_of(trainers, model, tokens):
    whole = slice(0, model.layout.elements)
    total = sum(trainer.gradient(whole) for trainer in trainers).cpu()
    return dict(model.layout.views(total / (tokens * trainers[0].gradient_scale)))


def expected_gradient(folder, groups, temperature=1.0):
    model = reference.load_model(folder)
    reference.backward(model, [plain(group) for group in groups], temperature)
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def count_rows(module):
    """A list that grows by the number of tokens in each call of the module."""
    rows = []
    module.register_forward_hook(lambda _, __, output: rows.append(output.shape[:-1].numel()))
    return rows


def count_logits(model):
    """A list that grows by the number of rows in each product with the head's weights."""
    rows, product = [], model.head.forward
    model.head.forward = lambda hidden: rows.append(len(hidden)) or product(hidden)
    return rows


def check_cached_logprobs(sample, models, temperature=1.0, tolerance=1e-4):
    """Each token is by its own version, from keys and values that earlier versions have made."""
    cache, inputs = None, sample["prompt_ids"]
    tokens = zip(sample["ids"], sample["logprobs"], sample["versions"], strict=True)
    for token, logprob, version in tokens:
        output = models[version](torch.tensor([inputs]), past_key_values=cache, use_cache=True)
        expected = (output.logits[0, -1] / temperature).log_softmax(0)[token]
        assert logprob == pytest.approx(expected.item(), abs=tolerance)
        cache, inputs = output.past_key_values, [token]
