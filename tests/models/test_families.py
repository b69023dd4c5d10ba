"""Today's model families in jobs that resize, against transformers' own eager pass."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

import jobs
import rankshift
import reference
import tiny
from rankshift.storage.archives import read_archive
from rankshift.storage.run_folder import RunFolder

pytestmark = pytest.mark.engines
RESIZING = ("ranks={policy: scripted, script: [1, 2]}", "checkpoint={every: 1, keep: 9}", "steps=2")
SIZES = "rollout={prompts_per_step: 3, lag: 0}", "offload.subgroup_size=65536"
WITH_EXPERTS = ("Qwen3-MoE", "DeepSeek-V3", "gpt-oss", "Qwen3-Next")
REPLAY = "train={replay_routing: true, activation_checkpointing: true}"


@pytest.fixture(scope="module")
def runs(make_config, tmp_path_factory):
    runs = {name: make_config(*RESIZING, *SIZES, model=name) for name in tiny.FAMILIES}
    for name in WITH_EXPERTS:
        runs[f"{name}, LoRA"] = make_config(*RESIZING, *SIZES, "lora.rank=4", model=name)
        runs[f"{name}, replay"] = make_config(*RESIZING, *SIZES, REPLAY, model=name)
    runs["lagging"] = make_config(
        *RESIZING, *SIZES, REPLAY, "rollout.lag=1", "train.learning_rate=0.02", model="Qwen3-MoE"
    )
    vision = tiny.save_with_vision(tmp_path_factory.mktemp("vision"))
    runs["vision"] = make_config(*RESIZING, *SIZES, f"model.name={vision}")
    jobs.run_together(2, runs.values(), timeout=600)
    return runs


def tensors_in(folder):
    return {n: t for f in Path(folder).glob("*.safetensors") for n, t in load_file(f).items()}


@pytest.mark.parametrize(
    "name", [*tiny.FAMILIES, *(f"{n}, replay" for n in WITH_EXPERTS), "vision"]
)
def test_samples_gradients_and_export_are_those_of_a_plain_pass(runs, name):
    config, samples = runs[name], jobs.samples(runs[name])
    steps, versions = reference.replay(config, samples)
    reference.check_run(config, steps, versions, tolerance=1e-4, sampler_tolerance=1e-3)
    assert [line["trainers"] for line in jobs.metrics(config)] == [1, 2]
    assert all(m["sampling/sampling_logp_difference/max"] < 1e-4 for m in jobs.metrics(config))
    versions[-1].load_state_dict(jobs.saved(config, 2, "master"), strict=False)
    exported = reference.load_model(Path(config.output, "model"))
    assert torch.equal(*(reference.distributions(m, samples[0]) for m in (exported, versions[-1])))


def test_the_table_of_models_in_the_docs_is_what_these_runs_did(runs):
    page = (jobs.ROOT / "docs/models.md").read_text()
    for name in tiny.FAMILIES:
        plain = re.search(
            "takes the plain path.*: (.*)", RunFolder(runs[name].output).log.read_text()
        )
        has_experts = "experts/max_load" in jobs.metrics(runs[name])[0]
        path = f"plain: {plain[1]}" if plain else "fast"
        assert f"| {name} | {'yes' if has_experts else 'no'} | {path} |" in page


def test_long_rope_has_samples_on_both_sides_of_its_switch_and_across_it(runs):
    ends = [
        (len(s["prompt_ids"]) > 24, len(s["prompt_ids"] + s["completion_ids"]) > 25)
        for s in jobs.samples(runs["Phi-3 with LongRoPE"])
    ]
    assert set(ends) == {(False, False), (False, True), (True, True)}


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_loras_default_targets_work_beside_experts(runs, name):
    import peft

    config = runs[f"{name}, LoRA"]
    base, sample = reference.load_model(config.model.name), jobs.samples(config)[0]
    before = reference.logprobs(base, sample)
    adapted = peft.PeftModel.from_pretrained(base, f"{config.output}/adapter")
    merged = reference.logprobs(reference.load_model(f"{config.output}/model"), sample)
    torch.testing.assert_close(reference.logprobs(adapted, sample), merged, atol=1e-4, rtol=0)
    assert (merged - before).abs().max() > 1e-3


def routes_of(model, sample):
    """(tokens, layers, experts) of the inputs that predict the completion."""
    ids = torch.tensor([sample["prompt_ids"] + sample["completion_ids"][:-1]])
    logits = torch.stack(model(ids, output_router_logits=True).router_logits, dim=1)
    return logits[len(sample["prompt_ids"]) - 1 :].topk(2).indices


def test_the_load_is_counted_and_an_expert_without_tokens_has_a_zero_gradient(runs):
    config = runs["Qwen3-MoE"]
    model, line = reference.load_model(config.model.name), jobs.metrics(config)[0]
    first = [s for s in jobs.samples(config) if not s["step"]]
    varied = [s for s in first if len({o["reward"] for o in first if o["row"] == s["row"]}) > 1]
    routes = torch.cat([routes_of(model, sample) for sample in varied])
    loads = torch.stack([routes[:, n].flatten().bincount(minlength=64) for n in (0, 1)]).double()
    assert line["experts/idle_share"] == pytest.approx((loads == 0).double().mean().item())
    assert line["experts/max_load"] == pytest.approx((loads.amax(1) / loads.mean(1)).mean().item())
    # In the last layer no prompt token has a part in the loss.
    gradient = jobs.applied_gradient(config, 0)["model.layers.1.mlp.experts.down_proj"]
    assert (gradient.flatten(1) == 0).all(1).tolist() == (loads[1] == 0).tolist() != [False] * 64


def test_replay_trains_a_token_on_the_experts_of_the_older_version_that_sampled_it(runs):
    config, reached = runs["lagging"], np.zeros(64, bool)
    sampler, trainer = (reference.load_model(config.model.name) for _ in range(2))
    trainer.load_state_dict(jobs.saved(config, 1, "master"), strict=False)
    moved = 0
    for group in read_archive(RunFolder(config.output).archive(1)):
        for sample in group.samples:
            (own,) = sample.sequences
            stored = np.array([np.frombuffer(e.ljust(8, b"\0"), "<u2") for e in own.experts]) - 1
            ids = {"prompt_ids": group.prompt_ids.tolist(), "completion_ids": own.ids.tolist()}
            assert stored.reshape(-1, 2, 2).tolist() == routes_of(sampler, ids).tolist()
            moved += (routes_of(trainer, ids) != routes_of(sampler, ids)).sum()
            reached[stored[:, 2:]] |= len({each.reward for each in group.samples}) > 1
    gradient = jobs.applied_gradient(config, 1)["model.layers.1.mlp.experts.down_proj"]
    assert moved > 20
    assert (gradient.flatten(1).abs().amax(1) > 1e-8).tolist() == reached.tolist()


def test_a_checkpoint_with_a_vision_tower_goes_out_in_the_form_in_which_it_came(runs):
    source, export = Path(runs["vision"].model.name), Path(runs["vision"].output, "model")
    before, after = tensors_in(source), tensors_in(export)
    assert before.keys() == after.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "visual" not in name}
    for name in ("config.json", "preprocessor_config.json"):
        assert (export / name).read_text() == (source / name).read_text()
    _, report = AutoModelForImageTextToText.from_pretrained(export, output_loading_info=True)
    assert not any(report.values())


@pytest.mark.parametrize(
    ("change", "setting", "message"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, "seed=0", "is quantized"),
        ({"hidden_act": "none such"}, "seed=0", "cannot build"),
        ({"model_type": "bert"}, "seed=0", "no causal language model"),
        ({}, "train.replay_routing=true", "has no experts"),
    ],
)
def test_a_model_that_cannot_work_is_refused_before_the_queue(
    make_config, tmp_path, change, setting, message
):
    path = tiny.save_model("llama", tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(rankshift.InputError, match=message):
        rankshift.api.batch_script(make_config(f"model.name={tmp_path}", setting))
