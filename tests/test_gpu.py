"""Real jobs on this machine's GPUs, with NCCL. Skipped where there is none."""

import os
import subprocess
import sys

import pytest
import torch

import jobs
import reference

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a GPU")


@pytest.fixture(scope="module")
def runs(make_config):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", os.environ["RANKSHIFT_TEST_GPUS"])
        if os.environ["RANKSHIFT_TEST_GPUS"] == "all":
            patch.delenv("CUDA_VISIBLE_DEVICES")
        count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
        if not (gpus := int(subprocess.check_output(count))):
            pytest.skip("needs a GPU")
        runs = {
            "float32": make_config("model.dtype=float32", "checkpoint={every: 1, keep: 9}"),
            "elastic": make_config("reproducible=true"),
            "colocated": make_config("reproducible=true", "ranks.policy=colocated"),
        }
        jobs.run_together(gpus, [runs["float32"], runs["elastic"]])
        jobs.run_together(1, [runs["colocated"]])
    return runs


def test_a_gpu_job_has_the_gradient_of_one_cpu_process(runs):
    config = runs["float32"]
    assert jobs.read(config, "manifest.json")["hardware"]["device"] != "cpu"
    for step, expected in enumerate(reference.replay(config, jobs.samples(config))[0]):
        applied = jobs.applied_gradient(config, step)
        assert reference.distance(applied, expected.clipped_gradient) < 1e-4


def test_bfloat16_is_the_default_and_gives_the_same_bits(runs):
    assert jobs.read(runs["elastic"], "model/config.json")["dtype"] == "bfloat16"
    assert jobs.learned(runs["elastic"]) == jobs.learned(runs["colocated"])
