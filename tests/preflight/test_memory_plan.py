"""The memory plan, from configs alone. The sizes are those on the models' cards."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import jobs
import large
import rankshift
import standin
from rankshift import api, host
from rankshift.models.files import ModelFiles
from rankshift.models.shape import Shape
from rankshift.offload.accelerator import Cuda
from rankshift.offload.performance import Traffic
from rankshift.offload.subgroups import states_of
from rankshift.offload.updater import Updater
from rankshift.preflight.memory_parts import Machine
from rankshift.preflight.memory_plan import MemoryPlan
from rankshift.slurm.submit import plan_memory


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return large.save_all(tmp_path_factory)


def planned(models, name, *overrides):
    (example,) = jobs.ROOT.glob(f"examples/*_{name.replace('8b', '7b')}.yaml")
    config = rankshift.load_config(example, overrides)
    return "\n".join(
        plan_memory(
            config,
            SimpleNamespace(
                model=ModelFiles(models[name]), frozen={}, eval_data=[], image_tokens=0
            ),
        )
    )


@pytest.mark.parametrize("name", [name for name in large.SIZES if name != "8b"])
def test_each_example_fits_the_machine_that_it_names(models, name, monkeypatch):
    monkeypatch.setattr(api.log, "warning", pytest.fail)
    millions = re.search(r"for ([\d,]+)M", planned(models, name))[1].replace(",", "")
    assert int(millions) / 1000 == pytest.approx(large.SIZES[name][0], rel=0.005)


@pytest.mark.parametrize(
    ("name", "reproducible", "trainer", "sampler", "state", "store"),
    [
        ("7b", False, 46, 15, 122, 30),
        ("7b", True, 76, 15, 122, 30),
        ("32b", False, 197, 66, 525, 131),
    ],
)
def test_the_exact_parts_are_the_bytes_of_each_parameter(
    models, make_config, name, reproducible, trainer, sampler, state, store
):
    config = make_config(
        f"reproducible={reproducible}", "offload.host_sum_fraction=0", "train.shards=1"
    )
    plan = MemoryPlan(config, Shape.read(models[name]), Machine(16, 4, has_gpus=True))
    found = [
        plan.trainer["weights"] + plan.trainer["gradient sum"],
        plan.sampler["weights"],
        4 * plan.host["optimizer state"],
        plan.host["weight store"],
    ]
    assert [size / 1e9 for size in found] == pytest.approx([trainer, sampler, state, store], abs=1)


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        (
            "7b",
            "train.shards=1",
            r"trainer's GPU needs at least 43\.\d GiB, and has 40.*Raise train.shards",
        ),
        ("32b", "ranks={policy: static, trainers: 2}", "Use more trainers"),
        ("32b", "slurm.gpu_memory_gib=24", "a rollout GPU needs at least 31.*tensor_parallel"),
        ("32b", "slurm.mem=100G", "each node needs at least 122.* Use more nodes"),
    ],
)
def test_what_cannot_fit_is_refused_with_what_to_change(models, name, override, message):
    with pytest.raises(rankshift.InputError, match=message):
        planned(models, name, override)


def test_a_reproducible_8b_run_fits_an_80_gb_gpu_with_part_of_its_sum_on_the_host(models, warnings):
    machine = "slurm={gpu_memory_gib: 79, mem: 470G}"
    plan = planned(models, "8b", "train.shards=1", "reproducible=replay", machine)
    assert float(re.search(r"trainer GPU: ([\d.]+)", plan)[1]) < 79
    assert "host_sum_fraction 0." in plan
    assert not warnings


def test_vllm_gets_what_the_update_and_nccl_leave(models, warnings):
    total = re.search(r"rollout GPU: ([\d.]+)", planned(models, "32b"))[1]
    assert 78 < float(total) <= 79
    assert not warnings
    planned(models, "32b", "rollout.engine_args.gpu_memory_utilization=0.92")
    assert re.fullmatch(r"a rollout GPU may need .* lower gpu_memory_utilization\.", *warnings)


def test_ranks_that_share_a_gpu_share_its_memory(models):
    with pytest.raises(rankshift.InputError, match=r"one of 5 parts.* 9\.\d GiB, and has 8\.0"):
        planned(models, "1.5b", "ranks.per_gpu=5", "train.shards=1")


def test_a_checkpoint_that_may_not_fit_the_warning_is_named(models, warnings):
    planned(models, "32b", "slurm.warning_seconds=300")
    assert re.match(r"a checkpoint has 393 GB, .* 300 s .* raise slurm.warning_seconds", *warnings)


def test_waiting_samples_that_may_overfill_shared_memory_only_warn(models, make_config, warnings):
    step = "rollout={prompts_per_step: 512, samples_per_prompt: 16, max_new_tokens: 8000, lag: 1}"
    machine = Machine(2, 2, has_gpus=True, shared_bytes=2**30)
    plan = MemoryPlan(make_config(step), Shape.read(models["1.5b"]), machine)
    assert plan.host["waiting samples~"] == pytest.approx(1.114e9, rel=0.001)
    plan.check()
    assert re.fullmatch(r"/dev/shm may need .* or rollout\.prompts_per_step\.", *warnings)


def test_a_sample_longer_than_a_micro_batch_counts_whole(models, make_config):
    def activations(tokens):
        config = make_config(
            f"rollout.max_new_tokens={tokens}", "train.activation_checkpointing=false"
        )
        plan = MemoryPlan(config, Shape.read(models["7b"]), Machine(8, 2, has_gpus=True))
        return plan.trainer["activations~"]

    assert activations(20_000) / activations(10_000) == pytest.approx(2, rel=0.1)


def test_residents_leave_room_for_the_longest_answer_after_any_number_of_short_ones(models):
    """The device is empty here, so the steps so far have needed none of it."""
    config = rankshift.load_config(jobs.ROOT / "examples/llama_70b.yaml")
    machine = Machine(32, 4, has_gpus=True, gpu_bytes=79 * 2**30)
    plan = MemoryPlan(config, Shape.read(models["70b"]), machine)
    own_state = 12 * 70.6e9 / 32
    assert sum(plan.trainer.values()) + own_state > machine.gpu_bytes
    assert sum(plan.trainer.values()) + plan.resident_bytes < machine.gpu_bytes

    def residents(most_bytes):
        with standin.installed():
            updater = Updater(
                Cuda(torch.device("cuda", 0)), 1024, 1, most_resident_bytes=most_bytes
            )
            states = states_of(updater.memory.arena([8 * 1024] * 3), 1024, 0)
            updater.place(states, Traffic("in place"))
            count = len(updater.residents)
            updater.swap_out()
            updater.memory.close()
        return count

    assert [residents(12 * 1024 * subgroups) for subgroups in (0, 3.5, 100)] == [0, 3, 8]


def test_a_small_model_keeps_its_residents_unless_ranks_share_the_gpu(models, make_config):
    def resident_bytes(per_gpu):
        machine = Machine(4, 1, has_gpus=True, gpu_bytes=79 * 2**30)
        config = make_config(f"ranks.per_gpu={per_gpu}")
        return MemoryPlan(config, Shape.read(models["1.5b"]), machine).resident_bytes

    assert resident_bytes(per_gpu=1) > 12 * 1.54e9
    assert resident_bytes(per_gpu=2) == 0


def test_one_memory_for_the_host_and_the_gpus_counts_once(models, make_config):
    """A node of four MI300A has 512 GiB, of which the host sees all and each GPU a quarter."""
    apart = Machine(8, 2, has_gpus=True, gpu_bytes=128 * 2**30, host_bytes=512 * 2**30)
    unified = replace(apart, unified_bytes=512 * 2**30)
    config = make_config("rollout.engine=vllm", "train.backend=deepspeed")

    def plan(machine):
        return MemoryPlan(config, Shape.read(models["32b"]), machine)

    def on_a_node(plan):
        return sum(plan.host.values()) + 4 * sum(plan.sampler.values())

    assert on_a_node(plan(apart)) > 800 * 2**30
    plan(apart).check()
    # The host's 367 GiB leave a GPU 36, and the weights alone have 61.
    with pytest.raises(rankshift.InputError, match=r"share one memory, needs .* and has 512\.0"):
        plan(unified).check()
    larger = plan(replace(unified, workers=32, nodes=8))
    larger.check()
    assert 500 * 2**30 < on_a_node(larger) <= 512 * 2**30
    assert larger.resident_bytes == 0


def test_a_dry_run_prints_the_plan_and_needs_no_weights(models, make_config):
    script = api.batch_script(make_config(f"model.name={models['7b']}"))
    assert re.search(
        r"^#   trainer GPU: [\d.]+ = weights 14\.2 \+ gradient sum 28\.4", script, re.M
    )


@pytest.mark.parametrize(("line", "folder", "limit", "stat"), [
    ("0::/job/step", "job", "memory.max", "anon"),
    ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss"),
])  # fmt: skip
def test_slurms_memory_limit_counts(tmp_path, monkeypatch, line, folder, limit, stat):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / limit).write_text("5000\n")
    (tmp_path / folder / "memory.stat").write_text(f"file 3000\n{stat} 1000\n")
    (tmp_path / "own").write_text(line)
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    assert (host.total_bytes(), host.available_bytes()) == (5000, 4000)
