"""A real vLLM engine sees images as transformers does, also after new weights."""

from contextlib import closing

import pytest
import torch

import jobs
import tiny
import tiny_vision
from rankshift import InputError
from rankshift.models.files import locate
from rankshift.models.weights import Weights
from seeing import SMOLVLM, Ours, check_logprobs
from tiny_vision import Reference

pytestmark = pytest.mark.engines


def serve(ours):
    from rankshift.engines.vllm_engine import VllmEngine

    ours.engine = VllmEngine(ours.model, ours.config.rollout, frozenset(tiny.EOS_IDS), 0.8)
    ours.engine.load(ours.model._loaded)
    return closing(ours.engine)


@pytest.mark.parametrize("name", ["limit_mm_per_prompt", "mm_processor_kwargs"])
def test_an_argument_that_images_would_override_is_refused(make_config, tmp_path, name):
    folder = tiny_vision.save_model("idefics3", tmp_path)
    ours = Ours(make_config, folder, f"rollout={{engine: vllm, engine_args: {{{name}: {{}}}}}}")
    with pytest.raises(InputError, match=f"with images, rankshift sets {name} itself"):
        serve(ours)


@pytest.mark.long
@pytest.mark.parametrize("kind", tiny_vision.FAMILIES)
@torch.no_grad()
def test_logprobs_are_those_of_transformers_in_two_versions(make_config, tmp_path, kind):
    if kind != "idefics3":
        pytest.importorskip("torchvision")
    # Only with one token for an image is Gemma's attention one that vLLM has on a CPU.
    changes = {"mm_tokens_per_image": 1} if kind == "gemma3" else {}
    folder = tiny_vision.save_model(kind, tmp_path, **changes)
    ours = Ours(make_config, folder, "rollout.engine=vllm", "model.vision_tower=trained")
    theirs = Reference(folder)
    if kind == "gemma3":
        with pytest.raises(InputError, match="on a CPU"):
            serve(ours)
        ours.model.vision.sees_both_ways = False
    with serve(ours):
        check_logprobs(ours, theirs, 1e-3)
        layout = ours.model.layout
        later = Weights(1, ours.model._flat + 0.02 * torch.randn(layout.elements), layout)
        theirs.model.load_state_dict(dict(layout.views(later.flat)), strict=False)
        ours.model.load(later)
        ours.engine.load(later)
        check_logprobs(ours, theirs, 1e-3)


@pytest.mark.long
def test_a_job_with_a_frozen_tower_trains_on_what_vllm_has_seen(make_config, tmp_path):
    data, _ = tiny_vision.save_rows(tmp_path)
    config = make_config(
        f"model.name={tiny_vision.save_model('idefics3', tmp_path / 'model')}",
        f"data.path={data}",
        f"rewards=[{tiny.REWARDS}:with_images]",
        "rollout={engine: vllm, lag: 0, temperature: 1.3}",
        "steps=2",
    )
    jobs.run_together(1, [config], timeout=600)
    for line in jobs.metrics(config):
        assert line["sampling/sampling_logp_difference/max"] < 1e-3


@pytest.mark.long
@torch.no_grad()
def test_so_are_those_of_smolvlm(make_config):
    folder = locate(SMOLVLM).folder
    settings = "model.image_processor_kwargs={do_image_splitting: false}"
    ours = Ours(
        make_config, folder, "rollout={engine: vllm, engine_args: {max_model_len: 512}}", settings
    )
    with serve(ours):
        theirs = Reference(folder, do_image_splitting=False)
        check_logprobs(ours, theirs, 1e-3, samples=1, limit=4)
