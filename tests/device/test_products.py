"""oneDNN's products, on any processor."""

import copy

import pytest
import torch

from rankshift.device import products
from rankshift.train.in_place import skip_dense_gradients


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("rows", [(130,), (1, 200), (3, 50)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_layer_on_onednn_has_the_gradients_of_a_plain_one(monkeypatch, rows, has_bias):
    monkeypatch.setattr(products, "_is_amd_with_avx512", lambda: True)
    torch.manual_seed(0)
    layer = torch.nn.Linear(140, 150, has_bias)
    plain = copy.deepcopy(layer).double()
    total = torch.ones_like(layer.weight)
    skip_dense_gradients(layer, lambda name: total)
    # Neither the inputs nor the gradient that comes back is contiguous.
    inputs = torch.randn(*rows, 280, requires_grad=True)
    plain_inputs = inputs.detach().double().requires_grad_()
    gradient = torch.randn(*rows, 300)[..., ::2]

    with torch.profiler.profile() as profile:
        outputs = layer(inputs[..., ::2])
        outputs.backward(gradient)
    expected = plain(plain_inputs[..., ::2])
    expected.backward(gradient.double())

    assert [event.name for event in profile.events()].count("mkldnn::_linear_pointwise") == 3
    close = {"check_dtype": False, "atol": 1e-4, "rtol": 1e-5}
    torch.testing.assert_close(outputs, expected, **close)
    torch.testing.assert_close(inputs.grad, plain_inputs.grad, **close)
    torch.testing.assert_close(total, 1 + plain.weight.grad, **close)
    if has_bias:
        torch.testing.assert_close(layer.bias.grad, plain.bias.grad, **close)
