"""A real vLLM engine with experts. vLLM cannot start it while another lives in the process."""

from contextlib import closing

import pytest
import torch

import reference
from in_process import generate, load, plain, request
from rankshift import JobError
from rankshift.config.learning import RolloutConfig
from rankshift.models.weights import Weights

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def served(tiny_model):
    from rankshift.engines.vllm_engine import VllmEngine

    model = load(tiny_model("Qwen3-MoE"))
    config = RolloutConfig(engine="vllm")
    with closing(VllmEngine(model, config, frozenset(), gpu_share=0.8)) as engine:
        yield engine, model


class Uploaded(torch.Tensor):
    """Stands for a tensor on a GPU. What is made from one is one too, but for its `cpu()`."""

    def cpu(self):
        return self.as_subclass(torch.Tensor)


@pytest.mark.parametrize("is_padded", [False, True])
def test_experts_are_cut_on_the_device_and_no_layers_pile_up_there(
    served, tiny_model, monkeypatch, is_padded
):
    from vllm.model_executor.model_loader.reload import layerwise

    from rankshift.engines import vllm_engine, vllm_weights

    engine, model = served
    uploads, given, waiting = [], {}, []
    as_in_a_checkpoint, layer_size = vllm_engine.as_in_a_checkpoint, layerwise.get_layer_size

    def upload(tensor, _):
        uploads.append(tensor.shape)
        return tensor.clone().as_subclass(Uploaded)

    def watched(*arguments):
        for name, tensor in as_in_a_checkpoint(*arguments):
            given[name] = isinstance(tensor, Uploaded)
            queues = (each.loaded_weights for each in layerwise.LAYERWISE_INFO.values())
            calls = (call.arguments for queue in queues for _, call in queue)
            waiting.append(sum(isinstance(call["loaded_weight"], Uploaded) for call in calls))
            yield name, tensor

    monkeypatch.setattr(vllm_weights, "_upload", upload)
    monkeypatch.setattr(vllm_engine, "as_in_a_checkpoint", watched)
    monkeypatch.setattr(layerwise, "get_layer_size", lambda layer: layer_size(layer) + is_padded)
    engine.load(Weights(10 + is_padded, model._flat, model.layout))
    # Each of two layers has 64 experts of three matrices, in two stacks.
    assert len(uploads) == 2 * 2
    assert [name for name in given if given[name]] == [n for n in given if ".experts." in n]
    assert max(waiting) == 64 * 3 - (not is_padded)
    (sample,) = plain(generate(engine, [request(0, 7, samples=1, limit=4)])[0])
    expected = reference.logprobs(reference.load_model(tiny_model("Qwen3-MoE")), sample, 1.0)
    assert sample["logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_load_without_the_experts_is_caught(served, monkeypatch):
    def without_experts(_, tensors):
        return {name: each for name, each in tensors.items() if ".experts." not in name}

    engine, model = served
    engine.load(Weights(1, model._flat, model.layout))
    monkeypatch.setattr("rankshift.engines.vllm_weights.revert_weight_conversion", without_experts)
    with pytest.raises(JobError, match=r"version 2, and found no \S+0\.mlp\.experts\."):
        engine.load(Weights(2, model._flat, model.layout))
