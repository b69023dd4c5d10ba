"""LoRA's layers in bfloat16, against peft's in float64."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import reference
from rankshift.device import Device
from rankshift.models.files import locate
from rankshift.models.module import Model


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("wide_tied", "model.layers.0.mlp.down_proj"),
        ("wide_untied", "model.layers.0.self_attn.q_proj"),
        ("gpt2", "transformer.h.0.mlp.c_fc"),
    ],
)
def test_a_layer_keeps_a_change_far_below_its_rounding_and_has_pefts_gradients(
    make_config, family, name
):
    config = make_config("lora={rank: 4, alpha: 8}", model=family)
    model = Model(locate(config.model.name), torch.bfloat16, Device(), run=config)
    model.pretrained.finish()
    ours = model.module.get_submodule(name)
    pefts = reference.with_adapter(reference.load_model(config.model.name), config)
    pefts = pefts.get_submodule(name).double()
    if ours.base_layer.bias is not None:
        ours.base_layer.bias.data.normal_()
    inputs = torch.randn(4, 4000, ours.in_features).bfloat16()
    before = ours(inputs).double()
    ours.lora_B["default"].weight.data.normal_(std=1e-4)
    pefts.load_state_dict(ours.state_dict())

    narrow = inputs.clone().requires_grad_()
    wide = inputs.double().requires_grad_()
    found = ours(narrow)
    expected = pefts(wide)
    change = (expected - pefts.base_layer(wide)).flatten()
    kept = (found - before).flatten() @ change / (change @ change)
    assert kept.item() == pytest.approx(1, abs=0.05)
    assert ((before + change.view_as(before)).bfloat16() - before).flatten() @ change < (
        0.5 * change @ change
    )

    gradient = torch.randn_like(found)
    found.backward(gradient)
    expected.backward(gradient.double())
    pairs = [(narrow, wide), *zip(ours.parameters(), pefts.parameters(), strict=True)]
    pairs = [(own.grad, theirs.grad) for own, theirs in pairs if theirs.requires_grad]
    assert len(pairs) == 3
    for own, theirs in pairs:
        assert (own - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.parametrize(("size", "least_change"), [(3e-4, 0), (3e-3, 1.5), (3e-2, 15), (0.1, 30)])
def test_the_trainer_and_the_merge_agree_however_far_training_has_gone(
    make_config, size, least_change
):
    """To a tenth of the change, or to bfloat16's noise. The least change is in units of that."""
    config = make_config("lora={rank: 16, alpha: 16}", model="wide_untied")
    model = Model(locate(config.model.name), torch.bfloat16, Device(), run=config)
    model.pretrained.finish()
    model.module.set_attn_implementation("sdpa")
    ids = torch.randint(3, 200, (4, 30))

    @torch.no_grad()
    def logprobs(module):
        return module(ids).logits.float().log_softmax(-1)

    before = logprobs(model.module)
    wide = AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.bfloat16).float()
    noise = (before - logprobs(wide)).abs()
    for name, parameter in model.parameters.items():
        if "lora_B" in name:
            parameter.data.normal_(std=size)
    trainers = logprobs(model.module)
    change = (trainers - before).abs()
    merged = AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.bfloat16)
    model.adapter.merge()
    merged.load_state_dict(model.module.state_dict())
    apart = (logprobs(merged) - trainers).abs()
    assert change.mean() > least_change * noise.mean()
    assert apart.mean() < max(0.1 * change.mean(), 2 * noise.mean())
    assert apart.max() < max(0.1 * change.max(), 3 * noise.max())


def test_a_merge_is_the_same_bits_for_vllm_and_the_export_on_any_threads(make_config):
    config = make_config("lora.rank=16", model="like_llama")
    found = []
    for threads in (1, 2):
        torch.manual_seed(0)
        model = Model(locate(config.model.name), torch.bfloat16, Device(), run=config)
        model.pretrained.finish()
        for parameter in model.parameters.values():
            parameter.data.normal_(std=0.01)
        with model.adapter.taken_out():
            plain = {name: each.data.clone() for name, each in model.module.named_parameters()}
        adapter = {name: each.data.clone() for name, each in model.parameters.items()}
        torch.set_num_threads(threads)
        cpu = torch.device("cpu")
        found.append({n: model.adapter.merged(n, each, adapter, cpu) for n, each in plain.items()})
        model.adapter.merge()
        torch.set_num_threads(1)
        found.append(dict(model.module.named_parameters()))
    for other in found[1:]:
        assert all(torch.equal(other[name], values) for name, values in found[0].items())
    assert not torch.equal(*(each["model.layers.0.mlp.up_proj.weight"] for each in (plain, other)))
