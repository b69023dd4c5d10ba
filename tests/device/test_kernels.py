"""FlashAttention 3 and the fused norms, on the stand-in GPU."""

import importlib
import sys

import pytest
import torch
from transformers import CONFIG_MAPPING

import reference
import standin
from in_process import load
from rankshift.device import Device, kernels
from rankshift.train.packing import Lengths, _Flash

# It has the arguments of the real one, and computes in the plainest way.
FLASH_3 = """
from itertools import pairwise
import torch

calls = []

def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    seqused_q=None, seqused_k=None, softmax_scale=None, causal=False,
):
    calls.append(len(q))
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1).float() for each in (k, v))
    outputs = []
    for rows, keys in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist())):
        rows, keys = slice(*rows), slice(*keys)
        scores = softmax_scale * q[rows].float().transpose(0, 1) @ k[keys].permute(1, 2, 0)
        later = torch.ones_like(scores).triu(1 + scores.shape[2] - scores.shape[1])
        weights = (scores - 1e9 * causal * later).softmax(-1)
        outputs.append((weights @ v[keys].transpose(0, 1)).transpose(0, 1))
    return torch.cat(outputs).to(q.dtype)
"""
AS_A_PAIR = FLASH_3.replace(".to(q.dtype)", ".to(q.dtype), None")
WRONG_GRADIENT = FLASH_3.replace("    outputs = []", "    v = 2 * v - v.detach()\n    outputs = []")


@pytest.fixture
def install(tmp_path, monkeypatch):
    kernels.flash_works.cache_clear()
    monkeypatch.setattr(kernels, "_flash_3_takes", set())
    monkeypatch.syspath_prepend(tmp_path)
    yield (tmp_path / "flash_attn_interface.py").write_text
    sys.modules.pop("flash_attn_interface", None)
    kernels.flash_works.cache_clear()


def attend(folder, same_bits=False):
    """A prompt of 5 tokens with two completions. Gives the result and the three gradients."""
    model = load(folder, torch.bfloat16)
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(12, heads, 8, generator=generator) for heads in (4, 2, 2)]
    inputs = [each.to(model.device.torch, torch.bfloat16).requires_grad_() for each in inputs]
    with model.device.same_bits(same_bits):
        assert model.has_flash
        output = _Flash(model, [Lengths(5, [3, 4])])(0, *inputs, 0.3)
        output.square().sum().backward()
    results = [output.detach(), *(each.grad for each in inputs)]
    return {number: each.float().cpu() for number, each in enumerate(results)}


@pytest.mark.parametrize("source", [FLASH_3, AS_A_PAIR], ids=["alone", "in a pair"])
def test_flash_3_is_tried_once_and_then_used_unless_the_bits_must_repeat(
    install, tiny_model, warnings, source
):
    install(source)
    folder = tiny_model()
    with standin.installed():
        expected = attend(folder, same_bits=True)
        calls = sys.modules["flash_attn_interface"].calls
        assert calls == [2]
        found = attend(folder)
    assert (calls, warnings) == ([2, 12], [])
    assert reference.distance(found, expected) < 0.02


@pytest.mark.parametrize(
    ("source", "capability", "message"),
    [
        ("raise ImportError('undefined symbol')", (9, 0), "undefined symbol"),
        (WRONG_GRADIENT, (9, 0), "its result is wrong"),
        (FLASH_3, (8, 0), None),
    ],
    ids=["does not load", "wrong gradient", "A100"],
)
def test_torchs_kernel_stays_where_flash_3_fails_or_does_not_suit(
    install, tiny_model, warnings, source, capability, message
):
    install(source)
    folder = tiny_model()
    with standin.installed(capability=capability):
        attend(folder)
    assert 12 not in getattr(sys.modules.get("flash_attn_interface"), "calls", [])
    expected = f"training goes without FlashAttention 3, and will be slower: {message}"
    assert warnings == ([expected] if message else [])


@pytest.mark.parametrize("family", kernels.FUSED_FAMILIES)
def test_a_fused_norm_computes_what_transformers_does(family):
    kind = next(name for name in CONFIG_MAPPING if name.replace("_", "") == family.lower())
    source = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
    norm = getattr(source, f"{family}RMSNorm")(16, eps=0.1)
    norm.weight.data.normal_()
    inputs = torch.randn(3, 2, 16)
    expected = norm(inputs)
    with standin.installed():
        Device().tune(norm)
        found = norm.cuda()(inputs.cuda())
        assert "rms_norm" in found.grad_fn.name()
        assert torch.allclose(found.cpu(), expected, atol=1e-5)
