"""In bfloat16 a reproducible run learns the same bits, however its model is sharded."""

import pytest

import jobs
import standin
from rankshift.config.loading import load_config
from rankshift.storage.run_folder import RunFolder

pytestmark = pytest.mark.engines
SETTINGS = (
    "reproducible=true",
    "model.dtype=bfloat16",
    "steps=3",
    "rollout.max_new_tokens=8",
    "train.micro_batch_tokens=24",
    "offload.subgroup_size=65536",
)
MODELS = {"dense": "qwen2", "experts": "Qwen3-MoE"}
RESIZING = "ranks={policy: scripted, script: [2, 4]}"
ON_FOUR = {
    "FSDP2, 2 shards, resizing": ("train.shards=2", RESIZING),
    "FSDP2, 3 shards, on the host": ("train={shards: 3, activation_checkpointing: host}",),
    "ZeRO-3, 2 shards, resizing": ("train={backend: deepspeed, shards: 2}", RESIZING),
}
KILLED = "killed with 2 shards, resumed with 4 of ZeRO-3"


@pytest.fixture(scope="module", params=["CPU", pytest.param("stand-in", marks=pytest.mark.long)])
def runs(request, make_config):
    def make(*overrides):
        return {name: make_config(*SETTINGS, *overrides, model=m) for name, m in MODELS.items()}

    runs = {name: make(*overrides) for name, overrides in ON_FOUR.items()}
    runs["whole"] = make()
    killed = make("train.shards=2", "checkpoint.every=1")
    resumed = ["train={backend: deepspeed, shards: 4}"]
    runs[KILLED] = {name: load_config(config, resumed) for name, config in killed.items()}
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "stand-in":
            for name, value in standin.environment(4).items():
                patch.setenv(name, value)
        jobs.run_together(1, runs["whole"].values())
        for config in killed.values():
            job = jobs.start_ranks(2, [config], "rankshift.worker.loop:Worker.train=kill in step 2")
            _, printed = jobs.finish(job)
            assert 0 < RunFolder(config.output).saved_steps() < 3, printed
        four = [config for name in (*ON_FOUR, KILLED) for config in runs[name].values()]
        seen = jobs.run_on_gpus(4, four, {"RANKSHIFT_TEST_NODES": "a a b b"}, timeout=900)
    return runs | {"seen": seen}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", [*ON_FOUR, KILLED])
def test_it_learns_the_bits_of_whole_weights_on_one_rank(runs, name, model):
    config = runs[name][model]
    assert jobs.read(config, "trace.json")["otherData"]["shards"] == config.train.shards
    assert all(line["grad_norm"] for line in jobs.metrics(config))
    assert jobs.learned(config) == jobs.learned(runs["whole"][model])
    if "resizing" in name:
        assert [line["trainers"] for line in jobs.metrics(config)] == [2, 4, 2]


def test_no_change_of_role_makes_a_communicator(runs):
    for ranks in runs["seen"]:
        assert any(rank["held"] for rank in ranks)
        assert [rank["made"] for rank in ranks] == [0] * 4
