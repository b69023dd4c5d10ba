"""LoRA's layers in bfloat16, against peft's in float64."""

import pytest
import torch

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
