"""Two real vLLM engines in one cell, which is their default group. Each rank runs this file."""

import sys
from contextlib import closing
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import jobs
import reference
import tiny
from in_process import generate, load, plain, request
from rankshift.config.learning import RolloutConfig
from rankshift.models.weights import Weights
from rankshift.processes import launched_rank

pytestmark = pytest.mark.engines


@pytest.mark.parametrize("tensor_parallel", [1, pytest.param(2, marks=pytest.mark.long)])
def test_an_engine_loads_generates_and_sleeps_while_the_other_of_its_cell_is_away(
    tiny_model, tmp_path, tensor_parallel
):
    arguments = __file__, tiny_model("wide_tied"), tmp_path / "store", tensor_parallel
    environment = {"PYTHONPATH": ":".join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    job = jobs.start_python(2 * tensor_parallel, *arguments, env=environment)
    status, output = jobs.finish(job, timeout=400)
    assert status == 0, output


def work_alone(engine, model, folder, versions):
    """Returns the samples of the last version, after checking each against a plain model."""
    start = model._flat
    for version in versions:
        noise = torch.randn(len(start), generator=torch.Generator().manual_seed(version))
        weights = Weights(version, start + 0.02 * noise, model.layout)
        expected = reference.load_model(folder)
        expected.load_state_dict(dict(model.layout.views(weights.flat)), strict=False)
        engine.load(weights)
        (group,) = generate(engine, [request(0, 9, limit=6)])
        for sample in plain(group):
            logprobs = reference.logprobs(expected, sample, 1.0).tolist()
            assert sample["logprobs"] == pytest.approx(logprobs, abs=1e-3)
        engine.sleep()
    return str([sample["completion_ids"] for sample in plain(group)])


def main(folder, path, tensor_parallel):
    from rankshift.engines.vllm_engine import VllmEngine

    uploads = set()
    weights_module = sys.modules["rankshift.engines.vllm_weights"]
    weights_module._upload = lambda tensor, _: uploads.add(tuple(tensor.shape)) or tensor
    torch.set_num_threads(1)
    rank = launched_rank()
    store = dist.FileStore(path)
    store.set_timeout(timedelta(seconds=300))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2 * tensor_parallel)
    model = load(folder)
    config = RolloutConfig(engine="vllm", tensor_parallel=tensor_parallel)
    with closing(VllmEngine(model, config, frozenset(tiny.EOS_IDS), gpu_share=0.8)) as engine:
        # An engine that waits in the store takes part in no collective.
        if rank < tensor_parallel:
            store.set("first", work_alone(engine, model, folder, [1, 3]))
            store.wait(["second"])
        else:
            store.wait(["first"])
            store.set("second", work_alone(engine, model, folder, [2, 4, 3]))
        assert store.get("first") == store.get("second")
    # Only o_proj and down_proj are split by their inputs.
    assert uploads == ({(128, 128), (128, 48)} if tensor_parallel > 1 else set())


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
