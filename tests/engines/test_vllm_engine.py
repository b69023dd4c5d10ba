"""One real vLLM engine in this process: versions, sleep, the prefix cache and the guard."""

import os
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import reference
import tiny
from in_process import (
    as_text,
    check_cached_logprobs,
    check_stop_texts,
    generate,
    load,
    plain,
    request,
)
from rankshift import InputError, JobError
from rankshift.config.learning import RolloutConfig
from rankshift.device import Device
from rankshift.models.files import locate
from rankshift.models.module import Model
from rankshift.models.weights import PRETRAINED, Weights

pytestmark = pytest.mark.engines
# Longer than two of the cache's blocks.
SYSTEM_PROMPT = 300


@pytest.fixture(scope="module")
def served(tiny_model):
    from rankshift.engines.vllm_engine import VllmEngine

    folder, config = tiny_model("wide_tied"), RolloutConfig(engine="vllm", temperature=1.3)
    model = load(folder)
    engine = VllmEngine(model, config, frozenset(tiny.EOS_IDS), gpu_share=0.8, decode=as_text)
    yield engine, model
    engine.close()


@pytest.fixture(scope="module")
def version(served, tiny_model):
    """Gives new weights, which differ by `scale` from the pretrained, and a plain model of them."""
    start, layout, numbers = served[1]._flat.clone(), served[1].layout, iter(range(1, 99))

    def make(scale=0.02):
        flat, model = (
            start + scale * torch.randn_like(start),
            reference.load_model(tiny_model("wide_tied")),
        )
        model.load_state_dict(dict(layout.views(flat)), strict=False)
        return Weights(next(numbers), flat, layout), model

    return make


def sampled(engine, model, requests):
    samples = [sample for group in generate(engine, requests) for sample in plain(group)]
    for sample in samples:
        expected = reference.logprobs(model, sample, 1.3)
        assert sample["logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)
    return [tuple(sample["completion_ids"]) for sample in samples]


def test_a_sample_ends_soon_after_a_stop_text(served, version):
    engine, _ = served
    engine.load(version()[0])
    check_stop_texts(engine)


def test_one_system_prompt_across_three_versions_never_hits_older_weights(
    served, version, monkeypatch
):
    engine, step, cached = served[0], served[0].llm.step, []

    def watched():
        outputs = step()
        cached.extend(output.num_cached_tokens for output in outputs)
        return outputs

    monkeypatch.setattr(engine.llm, "step", watched)
    for weights, model in (version() for _ in range(3)):
        engine.load(weights)
        cached.clear()
        for _ in range(2):
            sampled(engine, model, [request(0, SYSTEM_PROMPT, samples=1, limit=4)])
        assert cached[0] == 0 < cached[1]


def test_samples_follow_their_seeds_and_end_at_any_listed_eos(served, version):
    engine, (weights, model) = served[0], version()
    engine.load(weights)
    requests = [request(position, 5 + position, limit=12) for position in range(3)]
    together = sampled(engine, model, requests)
    assert together == [ids for each in requests for ids in sampled(engine, model, [each])]
    assert len(set(together)) == 12
    assert len(set(map(len, together))) > 2
    for *body, last in together:
        assert not set(body) & set(tiny.EOS_IDS)
        assert last in tiny.EOS_IDS or len(body) == 11


def test_more_prompts_than_a_step_can_read_are_read_in_parts(served, version):
    engine, (weights, model) = served[0], version()
    engine.load(weights)
    count = engine.llm.vllm_config.scheduler_config.max_num_batched_tokens // 499 + 1
    requests = [request(position, 499, samples=1, limit=2) for position in range(count)]
    assert len(sampled(engine, model, requests)) == count


def test_running_samples_take_a_new_version_and_no_new_prompt_hits_their_cache(served, version):
    engine, versions = served[0], [version(), version()]
    models = {weights.version: model for weights, model in versions}
    early, late = (replace(request(0, SYSTEM_PROMPT, limit=9), key=name) for name in "ab")
    engine.load(versions[0][0])
    engine.add(early)
    finished = {seat: s for _ in range(3) for seat, s in engine.step().finished.items()}
    engine.add(late)
    engine.load(versions[1][0])
    finished |= {seat: s for _ in range(3) for seat, s in engine.step().finished.items()}
    taken = {seat: sample for seat, (sample, _) in engine.take_back().items()}
    assert (engine.is_busy, engine.llm.has_unfinished_requests(), bool(taken)) == (
        False,
        False,
        True,
    )
    stamps = {name: set() for name in "ab"}
    for (name, _), sample in (finished | taken).items():
        check_cached_logprobs(vars(sample) | {"prompt_ids": early.prompt_ids}, models, 1.3, 1e-3)
        stamps[name].update(sample.versions)
    assert stamps == {"a": set(models), "b": {max(models)}}


def with_adapter(config):
    """A model under LoRA, an adapter that is not zero, and peft's own model with that adapter."""
    model = Model(locate(config.model.name), torch.float32, Device(), run=config)
    model.read_pretrained(
        slice(0, len(base := torch.zeros(model.base_layout.elements))), base, True
    )
    model.rest_on(Weights(PRETRAINED, base, model.base_layout))
    weights = Weights(100, 0.1 * torch.randn(model.layout.elements), model.layout)
    expected = reference.with_adapter(reference.load_model(config.model.name), config)
    expected.load_state_dict(dict(model.layout.views(weights.flat)), strict=False)
    return model, weights, expected


@pytest.mark.parametrize("has_adapter", [False, True])
def test_an_engine_that_lost_its_weights_and_buffers_in_sleep_wakes_as_it_was(
    served, version, make_config, monkeypatch, has_adapter
):
    """A CPU's sleep frees nothing, so this runs vLLM's GPU worker's over a backend that wipes."""
    from vllm.v1.worker.gpu_worker import Worker

    engine, (weights, model) = served[0], version()
    zeros = {name: 0 * tensor for name, tensor in weights.layout.views(weights.flat)}
    if has_adapter:
        ours, weights, model = with_adapter(
            make_config("lora={rank: 4, alpha: 8}", model="wide_tied")
        )
        monkeypatch.setattr(engine, "_model", ours)
    worker, calls = engine.llm.model_executor.driver_worker.worker, []

    class Wiping:
        def suspend(self, level):
            calls.append(level)
            worker.reload_weights(weights_iterator=iter(zeros.items()))
            for buffer in worker.model_runner.model.buffers():
                buffer.data.zero_()

        def resume(self, tags):
            calls.extend(tags)

    for name in ("sleep", "wake_up"):
        monkeypatch.setattr(type(worker), name, getattr(Worker, name))
    monkeypatch.setattr(worker, "_sleep_mode_backend", Wiping())
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda: (0, 0))
    engine.load(weights)
    before = sampled(engine, model, [request(0, 9)])
    engine.sleep()
    engine.load(weights)
    assert calls == [2, "weights", "kv_cache"]
    assert sampled(engine, model, [request(0, 9)]) == before


def test_what_only_a_gpus_vllm_needs_at_its_start_and_end(served, tiny_model, monkeypatch):
    """The CPU's vLLM has none of these faults, so its engine is replaced by one that has."""
    from rankshift.engines import vllm_engine

    llm, threads, roots = mock.MagicMock(), [8], []

    def start(settings, **_):
        threads.append(1)
        roots.append(os.environ["VLLM_CACHE_ROOT"])
        return llm

    monkeypatch.setattr(vllm_engine, "EngineArgs", arguments := mock.Mock())
    monkeypatch.setattr(vllm_engine.LLMEngine, "from_vllm_config", start)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    known = ["enable_extensible_kv_cache"]
    monkeypatch.setattr("rankshift.engines.vllm_arguments.ARGUMENTS", known)
    of_text = {"vision": None, "never_sampled": ()}
    for rank in range(2):
        os.environ["PMI_RANK"] = str(rank)
        device = SimpleNamespace(is_gpu=True, torch=torch.device("cuda", rank))
        own = {"module": served[1].module, "routing": served[1].routing}
        model = SimpleNamespace(device=device, folder=tiny_model(), **own, **of_text)
        engine = vllm_engine.VllmEngine(model, RolloutConfig(), frozenset(), 0.87)
    assert threads[-1] == 8
    llm.step = lambda: threads.append(64) or []  # as numba does, for n-grams
    engine.step()
    assert threads[-2:] == [64, 8]
    llm.reset_mock()
    assert len(set(roots)) == 2
    assert len(set(map(os.path.dirname, roots))) == 1
    given = arguments.call_args.kwargs
    assert (given["gpu_memory_utilization"], given["load_format"]) == (0.87, "dummy")
    assert given["disable_custom_all_reduce"] is True
    assert given["enable_extensible_kv_cache"] is False
    assert "enable_batch_sharded_sampling" not in given
    arguments().create_engine_config.assert_called_with(vllm_engine.UsageContext.LLM_CLASS)
    engine.sleep()
    engine.close()
    assert [call[0] for call in llm.mock_calls if "__mul__" not in call[0]] == [
        "sleep",
        "wake_up",
        "engine_core.shutdown",
    ]


def test_logits_that_are_not_finite_end_the_job(served, version, monkeypatch):
    engine = served[0]
    engine.load(version()[0])
    (inner,) = engine.llm.apply_model(lambda model: model)
    plain_logits = inner.compute_logits
    monkeypatch.setattr(inner, "compute_logits", lambda *given: plain_logits(*given) * torch.nan)
    with pytest.raises(JobError, match="vLLM's logits are not finite"):
        generate(engine, [request(0, 5, samples=1, limit=2)])


def test_a_stale_tied_head_is_caught_even_after_a_tiny_update(served, version, monkeypatch):
    served[0].load(version(1e-6)[0])
    monkeypatch.setattr("rankshift.engines.vllm_cpu.repack_heads", lambda _: None)
    with pytest.raises(JobError, match="computes the output head with other weights"):
        served[0].load(version(1e-6)[0])


@pytest.mark.parametrize(
    ("name", "called"),
    [
        ("1.mlp.up_proj", "layer 1.mlp"),
        ("0.self_attn.k_proj", "layer 0.self_attn"),
        ("norm", "norm"),
    ],
)
def test_a_layer_that_gets_other_weights_is_caught(served, version, monkeypatch, name, called):
    def spoiled(_, tensors):
        return {
            key: tensor * 1.001 if key.endswith(f".{name}.weight") else tensor
            for key, tensor in tensors.items()
        }

    monkeypatch.setattr("rankshift.engines.vllm_weights.revert_weight_conversion", spoiled)
    with pytest.raises(JobError, match=f"computes {called}"):
        served[0].load(version()[0])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vllm.LLMEngine.apply_model", "has no vllm.LLMEngine.apply_model. Install 'vllm>=0.26"),
        ("vllm.v1.engine.output_processor.RequestState", "has no vllm.v1.engine.output_processor."),
    ],
)
def test_a_name_that_vllm_lacks_is_named_before_the_start(tiny_model, monkeypatch, name, message):
    from rankshift.engines.vllm_preflight import check

    check(tiny_model("wide_tied"), RolloutConfig(engine="vllm"))
    monkeypatch.delattr(name)
    with pytest.raises(InputError, match=message):
        check(tiny_model("wide_tied"), RolloutConfig(engine="vllm"))
