"""The sampler and the trainer see an image as transformers' own processor and model do."""

import random
from functools import cache

import pytest
import torch

import tiny_vision
from rankshift.models.files import locate
from rankshift.samples.task import SamplingParams
from rankshift.train.logprobs import LogprobOptions, completion_logprobs
from seeing import ROWS, SMOLVLM, Ours, check_logprobs
from tiny_vision import Reference, png


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda kind: tiny_vision.save_model(kind, tmp_path_factory.mktemp(kind)))


@pytest.mark.parametrize(
    ("kind", "tower"),
    [
        *((kind, "frozen") for kind in tiny_vision.FAMILIES),
        *((kind, "trained") for kind in ("idefics3", "qwen3_vl", "gemma3")),
    ],
)
def test_logprobs_and_gradients_are_those_of_transformers(make_config, folder_of, kind, tower):
    ours = Ours(make_config, folder_of(kind), f"model.vision_tower={tower}")
    theirs = Reference(folder_of(kind))
    assert ours.model.shares_prompts == (kind != "gemma3")
    for logprobs in check_logprobs(ours, theirs, 2e-5):
        logprobs.sum().backward()
    expected = dict(theirs.model.named_parameters())
    assert (ours.model.parameters.keys() == expected.keys()) == (tower == "trained")
    for name, parameter in ours.model.parameters.items():
        torch.testing.assert_close(parameter.grad, expected[name].grad, atol=5e-4, rtol=1e-3)


@pytest.mark.long
@torch.no_grad()
def test_so_are_those_of_smolvlm(make_config):
    folder = locate(SMOLVLM).folder
    ours = Ours(make_config, folder, "model.image_processor_kwargs={do_image_splitting: false}")
    check_logprobs(ours, Reference(folder, do_image_splitting=False), 2e-4, samples=1, limit=4)


def test_positions_hold_on_the_plain_path_too(make_config, folder_of, monkeypatch):
    monkeypatch.setattr("rankshift.models.module.try_sharing", lambda _: "a test asks for it")
    folder = folder_of("qwen3_vl")
    check_logprobs(Ours(make_config, folder), Reference(folder), 2e-5)


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_vl"])
def test_an_image_of_any_size_gets_the_tokens_that_the_processor_gives(
    make_config, folder_of, kind
):
    ours = Ours(make_config, folder_of(kind))
    theirs = Reference(folder_of(kind))
    rng = random.Random(0)
    for _ in range(40):
        images = [png(0, rng.randint(4, 90), rng.randint(4, 90))]
        expected = theirs.ask("What is it?", images)["input_ids"][0].tolist()
        assert ours.request(0, images).prompt_ids == expected


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_placeholder_is_never_sampled(make_config, folder_of, temperature):
    ours = Ours(make_config, folder_of("qwen2_vl"))
    config = ours.model.module.config
    placeholders = [config.image_token_id, config.video_token_id]
    liking = torch.zeros(config.text_config.vocab_size).index_fill(0, torch.tensor(placeholders), 9)
    ours.model.head.register_forward_hook(lambda _, __, logits: logits + liking)
    (piece,) = ours.sample([ours.request(0, ROWS[0], params=SamplingParams(temperature))])
    assert not {token for each in piece.sequences for token in each.ids} & set(placeholders)


def test_a_frozen_tower_runs_once_for_a_group(make_config, folder_of):
    ours = Ours(make_config, folder_of("gemma3"))
    calls = []
    ours.model.vision.frozen[0].register_forward_hook(lambda *_: calls.append(1))
    pieces = ours.sample([ours.request(0, ROWS[0])])
    completion_logprobs(ours.model, pieces * 2, LogprobOptions(1.0))
    assert len(calls) == 1
