"""A real vLLM engine with experts. vLLM cannot start it while another lives in the process."""

from contextlib import closing

import pytest

from in_process import load
from rankshift import JobError
from rankshift.config.learning import RolloutConfig
from rankshift.models.weights import Weights

pytestmark = pytest.mark.engines


def test_a_load_without_the_experts_is_caught(tiny_model, monkeypatch):
    from rankshift.engines import vllm_engine

    def without_experts(_, tensors):
        return {name: each for name, each in tensors.items() if ".experts." not in name}

    model = load(tiny_model("Qwen3-MoE"))
    config = RolloutConfig(engine="vllm")
    with closing(vllm_engine.VllmEngine(model, config, frozenset(), gpu_share=0.8)) as engine:
        engine.load(Weights(1, model._flat, model.layout))
        monkeypatch.setattr(vllm_engine, "revert_weight_conversion", without_experts)
        with pytest.raises(JobError, match=r"version 2, and found no \S+0\.mlp\.experts\."):
            engine.load(Weights(2, model._flat, model.layout))
