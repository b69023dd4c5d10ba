"""The two `torch` engines in this process, on each architecture, against plain transformers."""

import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import TopKLogitsWarper, TopPLogitsWarper

import reference
import tiny
from groups import group_of, ids_of, sample_of
from in_process import (
    check_cached_logprobs,
    check_stop_texts,
    count_logits,
    count_rows,
    expected_gradient,
    generate,
    gradient_of,
    load,
    make_engine,
    make_trainer,
    plain,
    request,
)
from rankshift import InputError, JobError
from rankshift.chat.tokenizer import Tokenizer
from rankshift.config import RolloutConfig
from rankshift.device import Device
from rankshift.engines import torch_engine
from rankshift.engines.engine import Request
from rankshift.engines.sampling import draw
from rankshift.engines.torch_engine import TorchEngine
from rankshift.models.files import ModelFiles
from rankshift.models.weights import Layout, Weights
from rankshift.samples.task import SamplingParams
from rankshift.train.gradients import GradientSum

ARCHITECTURES = [*tiny.SHARING, *tiny.PLAIN]


@pytest.fixture(scope="module")
def uneven_groups(tiny_model):
    """Three groups with lengths 1 to 60, whose stored probabilities make some ratios clip."""
    rng, model, groups = random.Random(1), reference.load_model(tiny_model()), []
    for prompt_length in (1, 9, 30):
        samples = [
            sample_of([rng.randrange(260) for _ in range(length)], reward=rng.random())
            for length in (1, 1, 2, 3, 5, 20, 40, 60)
        ]
        groups.append(group_of(request(0, prompt_length).prompt_ids, samples))
        for sample, as_dict in zip(samples, plain(groups[-1]), strict=True):
            true = reference.logprobs(model, as_dict).tolist()
            sample.sequences[0].logprobs[:] = [value + rng.uniform(-0.4, 0.4) for value in true]
    return groups


@pytest.mark.parametrize("temperature", [0.6, 1.5])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_sampler_and_trainer_agree_with_transformers(make_config, tiny_model, name, temperature):
    model = load(tiny_model(name))
    assert model.shares_prompts == (name in tiny.SHARING)
    engine = make_engine(model, temperature, range(200, 208))
    requests = [request(0, 7), request(1, 1), request(2, 30, limit=1), request(3, 12, limit=70)]
    groups = generate(engine, requests, steps_apart=5)
    original = reference.load_model(tiny_model(name))
    for sample in (sample for group in groups for sample in plain(group)):
        expected = reference.logprobs(original, sample, temperature)
        assert sample["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)

    samples = [sample for group in groups for sample in group.samples]
    for number, sample in enumerate(samples):
        sample.reward = float(number % 4 == 0)
    recompute = f"train.activation_checkpointing={temperature > 1}"
    trainer = make_trainer(model, make_config(f"rollout.temperature={temperature}", recompute))
    trainer.accumulate(groups)
    found = gradient_of([trainer], model, sum(sample.trained_tokens for sample in samples))
    assert (
        reference.distance(found, expected_gradient(tiny_model(name), groups, temperature)) < 1e-5
    )
    assert trainer.finish_step().largest_gap < 1e-4


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize("budget", [1, 50, 200, 4096])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_any_micro_batch_size_and_trainer_count_gives_one_gradient(
    make_config, tiny_model, uneven_groups, monkeypatch, count, budget, reproducible
):
    monkeypatch.setattr(Device, "attention_block_tokens", 48)
    config = make_config(f"train.micro_batch_tokens={budget}", f"reproducible={reproducible}")
    models = [load(tiny_model()) for _ in range(count)]
    trainers = [make_trainer(model, config) for model in models]
    for number, trainer in enumerate(trainers):
        for group in uneven_groups[number::count]:
            trainer.sleep()
            trainer.accumulate([group])
    found = gradient_of(trainers, models[0], tokens=3 * 132)
    assert reference.distance(found, expected_gradient(tiny_model(), uneven_groups)) < 1e-5


def test_a_sample_ends_soon_after_a_stop_text(tiny_model):
    check_stop_texts(make_engine(load(tiny_model())))


def test_training_reads_a_prompt_once_and_makes_logits_in_bounded_chunks(
    make_config, tiny_model, uneven_groups, monkeypatch
):
    monkeypatch.setattr(Device, "logits_per_chunk", 50 * 260)
    model, group = load(tiny_model()), uneven_groups[2]
    equal = group_of([5, 6], [sample_of([7], [-1.0], reward=0.1) for _ in range(3)])
    read, trainer = (
        count_rows(model.module.get_input_embeddings()),
        make_trainer(model, make_config()),
    )
    logits = count_logits(model)
    trainer.accumulate([equal, group])
    assert read == [30 + 132 - 8]
    assert logits[:3] == [50, 50, 32]
    found = gradient_of([trainer], model, tokens=132)
    assert reference.distance(found, expected_gradient(tiny_model(), [group])) < 1e-5


def test_no_pass_on_the_plain_path_is_over_the_budget(make_config, tiny_model):
    samples = [sample_of([5] * (3 + n), [-5.5] * (3 + n), reward=float(n % 2)) for n in range(8)]
    model, group = load(tiny_model("windowed")), group_of([7] * 200, samples)
    read = count_rows(model.module.get_input_embeddings())
    (trainer := make_trainer(model, make_config("train.micro_batch_tokens=450"))).accumulate(
        [group]
    )
    assert (len(read), max(read) <= 450) == (4, True)
    found = gradient_of([trainer], model, tokens=52)
    assert reference.distance(found, expected_gradient(tiny_model("windowed"), [group])) < 1e-5


def test_an_adapters_folder_is_merged_into_its_base(tiny_model, tmp_path):
    import peft

    settings = peft.LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear")
    adapted = peft.get_peft_model(reference.load_model(tiny_model()), settings)
    adapted.save_pretrained(tmp_path)
    (group,) = generate(make_engine(load(tmp_path)), [request(0, 6)])
    for sample in plain(group):
        expected = reference.logprobs(adapted, sample).tolist()
        assert sample["logprobs"] == pytest.approx(expected, abs=1e-4)


def test_a_model_with_a_missing_tensor_is_refused(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"has no model\.norm\.weight"):
        load(folder)


def test_activation_checkpointing_keeps_less(make_config, tiny_model, uneven_groups):
    def kept_bytes(setting):
        config, sizes = make_config(f"train.activation_checkpointing={setting}"), []
        trainer = make_trainer(load(tiny_model()), config)
        hooks = (lambda tensor: sizes.append(tensor.nbytes) or tensor, lambda tensor: tensor)
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            trainer.accumulate(uneven_groups)
        return sum(sizes)

    assert kept_bytes(True) < kept_bytes(False) / 2


def test_rollout_reads_a_prompt_once_and_computes_no_ended_row(tiny_model):
    model = load(tiny_model())
    read = count_rows(model.module.get_input_embeddings())
    engine = make_engine(model)
    groups = generate(engine, [request(0, 20), request(1, 9)], steps_apart=2)
    lengths = [sample.trained_tokens for group in groups for sample in group.samples]
    assert len(set(lengths)) > 3
    assert sum(read) == 20 + 9 + sum(lengths) - len(lengths)
    # The second group joined the first one's batch.
    assert read[2] == 9
    assert read[3] > 4


def test_a_sample_does_not_depend_on_its_batch(tiny_model):
    engine = make_engine(load(tiny_model()))
    requests = [request(position, 5 + position) for position in range(4)]
    together = generate(engine, requests)
    alone = [generate(engine, [each])[0] for each in requests]
    ids = [[tuple(ids_of(s)) for g in groups for s in g.samples] for groups in (together, alone)]
    assert ids[0] == ids[1]
    assert len(set(ids[0])) == 16


@pytest.mark.parametrize("name", ["llama", "windowed", "Qwen3-MoE"])
def test_first_done_reads_short_prompts_together_and_draws_the_same_samples(tiny_model, name):
    model = load(tiny_model(name))
    model.routing.replays = name == "Qwen3-MoE"
    requests = [request(n, 5 + n, samples=1 + n % 3, limit=6) for n in range(4)]
    alone = [generate(make_engine(model), [each])[0] for each in requests]
    read = count_rows(model.module.get_input_embeddings())
    engine = TorchEngine(model, RolloutConfig(order="first_done"), frozenset(tiny.EOS_IDS))
    for found, expected in zip(generate(engine, requests), alone, strict=True):
        for ours, theirs in zip(found.sequences, expected.sequences, strict=True):
            assert (ours.ids.tolist(), ours.experts) == (theirs.ids.tolist(), theirs.experts)
            assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-5)
    assert (read[0] == 5 + 6 + 7 + 8) == model.shares_prompts


def test_samples_that_are_handed_back_go_on_as_if_they_had_stayed(tiny_model):
    engine, requests = make_engine(load(tiny_model())), [request(0, 6), request(1, 9)]
    stayed = generate(engine, requests)
    engine.add(requests[0])
    finished = {seat: s for _ in range(4) for seat, s in engine.step().finished.items()}
    engine.add(requests[1])
    taken = engine.take_back()
    assert (engine.is_busy, {len(sample.ids) for sample, _ in taken.values()}) == (False, {0, 4})
    for (group, number), (sample, seed) in taken.items():
        ids = requests[group.position].prompt_ids + sample.ids
        (rest,) = generate(engine, [Request(group, ids, [seed], 45 - len(sample.ids))])
        sample.ids += ids_of(rest.samples[0])
        finished[group, number] = sample
    found = [[finished[each.key, n].ids for n in range(4)] for each in requests]
    assert found == [list(map(ids_of, group.samples)) for group in stayed]


@pytest.mark.parametrize("name", ["llama", "windowed"])
def test_running_samples_take_a_new_version_and_keep_their_cache(tiny_model, name):
    engine = make_engine(model := load(tiny_model(name)), ends=())
    models = [reference.load_model(tiny_model(name)) for _ in range(2)]
    newer = Weights(1, model._flat + 0.05 * torch.randn_like(model._flat), model.layout)
    models[1].load_state_dict(dict(model.layout.views(newer.flat)), strict=False)
    engine.add(first := request(0, 6, limit=7))
    for _ in range(3):
        engine.step()
    engine.load(newer)
    while not (finished := engine.step().finished):
        pass
    for sample in finished.values():
        assert sample.versions == [0] * 3 + [1] * 4
        check_cached_logprobs(vars(sample) | {"prompt_ids": first.prompt_ids}, models)


def scripted_group(config, folder, monkeypatch, outputs, limit):
    """Generate with the draws replaced by these outputs, which then go on with 9s."""
    script = {}

    def follow_script(logits, temperature, generators, never):
        for generator in generators:
            if generator not in script:
                script[generator] = iter(outputs[len(script)])
        tokens = [next(script[generator], 9) for generator in generators]
        return torch.tensor(tokens), logits.log_softmax(dim=1)[range(len(tokens)), tokens]

    monkeypatch.setattr(torch_engine, "draw", follow_script)
    engine = make_engine(load(folder), 1.0, Tokenizer(ModelFiles(folder), config).eos_ids)
    (group,) = generate(engine, [request(0, 4, len(outputs), limit)])
    for number, sample in enumerate(group.samples):
        sample.reward = float(number**2)
    return group


A, B, HALF_OF_E_ACUTE = tiny.make_tokenizer().convert_tokens_to_ids(["a", "b", "Ã"])


@pytest.mark.parametrize(
    ("eos_ids", "outputs", "ended"),
    [
        pytest.param([1, 7], [[5, 6, 7], [1]], [True, True], id="any listed EOS ends a sample"),
        pytest.param([2], [[5, 2], [2], [5, 6, 7, 8]], [True, True, False], id="pad is EOS"),
        pytest.param([2], [[A, B, 2], [HALF_OF_E_ACUTE, 2]], [True, True], id="no re-tokenising"),
    ],
)
def test_exactly_the_sampled_ids_are_trained(
    make_config, tmp_path, monkeypatch, eos_ids, outputs, ended
):
    folder = tiny.save_model("llama", tmp_path, eos_ids)
    group = scripted_group(make_config(), folder, monkeypatch, outputs, limit=4)
    assert list(map(ids_of, group.samples)) == outputs
    assert [sample.ended for sample in group.samples] == ended
    model, tokens = load(folder), sum(map(len, outputs))
    trainer = make_trainer(model, make_config())
    trainer.accumulate([group])
    found = gradient_of([trainer], model, tokens)
    assert reference.distance(found, expected_gradient(folder, [group])) < 1e-5
    assert trainer.finish_step().tokens == tokens


def test_draws_follow_the_distribution_at_the_temperature():
    logits = torch.full((700,), -torch.inf)
    places, chances = [0, 255, 256, 300, 699], [0.4, 0.05, 0.2, 0.1, 0.25]
    logits[places] = 0.5 * torch.tensor(chances).log() + 3
    generators = [np.random.default_rng(seed) for seed in range(10_000)]
    tokens, logprobs = (
        t.tolist() for t in draw(logits.expand(10_000, -1), SamplingParams(0.5), generators)
    )
    assert set(tokens) == set(places)
    assert [tokens.count(place) / 10_000 for place in places] == pytest.approx(chances, abs=0.015)
    assert logprobs[tokens.index(300)] == pytest.approx(np.log(0.1), abs=1e-5)


@pytest.mark.parametrize(("top_p", "top_k"), [(0.8, 0), (1.0, 5), (0.5, 9)])
def test_top_p_and_top_k_keep_transformers_tokens_and_their_whole_probabilities(top_p, top_k):
    logits = kept = torch.randn(1, 300, generator=torch.Generator().manual_seed(0)) * 4
    for warper in (TopKLogitsWarper(top_k or 300), TopPLogitsWarper(top_p)):
        kept = warper(None, kept)
    generators = [np.random.default_rng(seed) for seed in range(3000)]
    tokens, logprobs = draw(logits.expand(3000, -1), SamplingParams(1.0, top_p, top_k), generators)
    assert torch.bincount(tokens, minlength=300) / 3000 == pytest.approx(
        kept.softmax(1)[0], abs=0.03
    )
    assert set(tokens.tolist()) == set(kept[0].isfinite().nonzero().ravel().tolist())
    assert torch.allclose(logprobs, logits.log_softmax(1)[0, tokens], atol=1e-5)


def test_fixed_point_notices_what_the_cast_would_hide():
    total = GradientSum(Layout([("weight", torch.empty(3))]), Device(), max_terms=8)

    def add(value):
        total.clear()
        total.begin()
        total.add("weight", total.scale * torch.tensor([1.0, value, 2.0]))
        total.finish()
        return total.is_non_finite

    assert [add(value) for value in (float("nan"), 3.0, float("inf"))] == [True, False, True]
    with pytest.raises(JobError, match="the gradient of weight reaches"):
        add(-1e12)


@pytest.mark.parametrize("rows", [1, 6, 48, 49])
def test_a_wide_layer_gives_the_same_product_for_any_number_of_rows(rows):
    layer, inputs = torch.nn.Linear(512, 640), torch.randn(1, rows, 512)
    expected = layer(inputs)
    Device().tune(layer)
    with torch.no_grad():
        assert torch.allclose(layer(inputs), expected, atol=1e-5)
