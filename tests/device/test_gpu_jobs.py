"""Whole jobs through the product's GPU branches, on the stand-in, beside the same jobs on a CPU."""

import json
import sys
from pathlib import Path
from statistics import mean

import pytest

import jobs
import rankshift
import standin
import tiny
from rankshift.models.files import locate
from rankshift.models.shape import Shape
from rankshift.preflight.memory_parts import ALLOWANCE, Machine
from rankshift.preflight.memory_plan import MemoryPlan

pytestmark = pytest.mark.standin
RESIZING = ("ranks={policy: scripted, script: [1, 3, 2]}", "model.dtype=float32", "steps=3")
KL, ZERO = "train.kl_coef=0.5", "train.backend=deepspeed"
CASES = {
    "resizing": ("llama", "steps=6"),
    "LoRA with KL": ("qwen3", KL, "lora={rank: 4, alpha: 8}", "train.learning_rate=1e-2"),
    "tools": ("tools", *tiny.WITH_TOOLS, "offload.subgroup_size=32768"),
    "half on the GPU": ("gpt_neox", "offload={gpu_fraction: 0.5, residents: 1}"),
    "all on the GPU": ("gpt2", "offload={gpu_fraction: 1, residents: 0}", "reproducible=true"),
    "sum on the host": ("llama", "offload.host_sum_fraction=0.4", "reproducible=true"),
    "experts": ("Qwen3-MoE", "train.replay_routing=true", "offload.subgroup_size=65536"),
    "frozen models": ("qwen2", "train.teacher=BIG", "rewards=[{model: JUDGE}]"),
    "resumed": ("qwen2", "steps=4"),
}


def norms(config):
    return [line["grad_norm"] for line in jobs.metrics(config)]


@pytest.fixture(scope="module")
def runs(make_config, tiny_model, tmp_path_factory):
    """On the stand-in, two ranks share a node and the third has its own."""
    judge = tiny.save_classifier("llama", tmp_path_factory.mktemp("judge"))

    def make(model, *overrides):
        filled = (
            o.replace("JUDGE", str(judge)).replace("BIG", str(tiny_model())) for o in overrides
        )
        return make_config(*RESIZING, *filled, model=model)

    on_cpu, on_gpu = ({name: make(*case) for name, case in CASES.items()} for _ in range(2))
    sizes = "rollout={prompts_per_step: 6, max_new_tokens: 2}", "offload.gpu_fraction=0.5"
    switching = make_config("ranks.policy=colocated", "steps=12", KL, *sizes)
    jobs.run_together(3, on_cpu.values())
    spare = make("llama", "offload.gpu_fraction=0.5", "steps=1")
    # Its prompts are as short as ever, and the plan is for one that fills the GPU.
    tight = make("llama", "offload.gpu_fraction=0.5", "steps=1", "data.max_prompt_tokens=1000000")
    configs = [
        switching,
        spare,
        tight,
        rankshift.load_config(on_gpu["resumed"], ["steps=2"]),
        *on_gpu.values(),
    ]
    env = standin.environment(2) | {"RANKSHIFT_TEST_NODES": "a a b"}
    seen = jobs.run_on_gpus(3, configs, env)
    others = {"switching": switching, "spare": spare, "tight": tight}
    return {"cpu": on_cpu, "gpu": on_gpu, "seen": seen} | others


@pytest.mark.parametrize("name", CASES)
def test_three_ranks_that_resize_at_each_step_give_the_cpus_gradient_norms(runs, name):
    on_cpu, on_gpu = runs["cpu"][name], runs["gpu"][name]
    hardware = jobs.read(on_gpu, "manifest.json")["hardware"]
    assert (hardware["device"], hardware["nodes"]) == (standin.NAME, 2)
    assert [line["trainers"] for line in jobs.metrics(on_gpu)][:3] == [1, 3, 2]
    assert all(norms(on_cpu))
    print(max(abs(a / b - 1) for a, b in zip(norms(on_gpu), norms(on_cpu), strict=True)))
    assert norms(on_gpu) == pytest.approx(norms(on_cpu), rel=1e-5)


def test_a_job_keeps_residents_only_where_its_largest_step_leaves_room(runs):
    def resident_share(config):
        events = jobs.read(config, "trace.json")["traceEvents"]
        return max(event["args"].get("resident_share", 0) for event in events)

    assert resident_share(runs["spare"]) > 0.3
    assert resident_share(runs["tight"]) == 0


def test_after_20_switches_the_device_holds_what_it_held_after_the_first(runs):
    for rank in runs["seen"][0]:
        sizes = [size for _, size in rank["held"]]
        assert len(sizes) > 20
        # A collective may still hold the barrier's one number.
        assert sizes == pytest.approx([sizes[0]] * len(sizes), abs=8)


def test_a_switch_leaves_only_the_new_roles_weights(runs):
    """The trainer also had a reference model and a gradient sum."""
    plan = plan_of(runs["switching"], 3)
    staging = 4 * 12 * runs["switching"].offload.subgroup_size
    for rank in runs["seen"][0]:
        for size in (size for role, size in rank["held"] if role == "rollout"):
            assert size - staging == pytest.approx(plan.sampler["weights"], rel=0.05)


def test_a_finished_run_leaves_the_gpu_empty(runs):
    # The rotary embedding's few frequencies stay.
    assert max(rank["left"] for rank in runs["seen"][-1]) < 2048


def plan_of(config, workers):
    shape = Shape.of(Path(config.model.name), config)
    return MemoryPlan(config, shape, Machine(workers, 1, has_gpus=True, gpu_bytes=16 * 2**30))


@pytest.fixture(scope="module")
def full(make_config, tmp_path_factory):
    """Gives a config whose prompts and answers are all as long as they may be."""
    data = tmp_path_factory.mktemp("data") / "prompts.jsonl"
    data.write_text("".join(json.dumps({"prompt": c * 63, "flat": False}) + "\n" for c in "cdef"))
    sizes = "prompts_per_step: 2, samples_per_prompt: 4, max_new_tokens: 80"
    return lambda model, *overrides: make_config(
        "steps=1",
        f"data={{path: {data}, max_prompt_tokens: 64}}",
        f"rollout={{{sizes}, ignore_eos: true}}",
        "offload={subgroup_size: 16384, gpu_fraction: 0.5, residents: 0}",
        "ranks={policy: static, trainers: 1}",
        # One group fills a pass. Whether two would share a larger one depends on timing.
        "train.micro_batch_tokens=384",
        *overrides,
        model=model,
    )


def check_plan(config, seen):
    plan = plan_of(config, len(seen))
    for parts, rank in ((plan.sampler, seen[0]), (plan.trainer, seen[-1])):
        print(ratio := (sum(parts.values()) - parts[ALLOWANCE]) / rank["peak"])
        assert 1 <= ratio <= 1.15


RECOMPUTE = "train.activation_checkpointing=true"
PLANNED = {
    "bfloat16": ("like_qwen3",),
    "float32": ("like_llama", "model.dtype=float32"),
    "reproducible": ("like_llama", "reproducible=true", RECOMPUTE),
    "LoRA": ("like_qwen3", "lora.rank=8", KL),
    "KL, residents": ("like_llama", KL, "offload.residents=20", "steps=2"),
}


@pytest.fixture(scope="module")
def peaks(full):
    configs = [full(*case) for case in PLANNED.values()]
    seen = jobs.run_on_gpus(2, configs, standin.environment(2))
    return dict(zip(PLANNED, zip(configs, seen, strict=True), strict=True))


@pytest.mark.parametrize("name", PLANNED)
def test_the_memory_plan_is_within_15_percent_of_the_peak_and_never_under(peaks, name):
    check_plan(*peaks[name])


SHARDED = {
    "FSDP2": ("train={shards: 2, micro_batch_tokens: 384}",),
    "FSDP2, on the host": (
        "train={shards: 2, micro_batch_tokens: 384, activation_checkpointing: host}",
        "reproducible=true",
    ),
    "ZeRO-3": ("train={shards: 2, micro_batch_tokens: 384}", ZERO),
    "ZeRO-3, recomputed": ("train={shards: 2, micro_batch_tokens: 100}", ZERO, RECOMPUTE),
}


@pytest.fixture(scope="module")
def sharded(full):
    """The first of the three ranks is spare."""
    configs = [
        full("like_llama", "ranks.trainers=2", "steps=2", *each) for each in SHARDED.values()
    ]
    seen = jobs.run_on_gpus(3, configs, standin.environment(3))
    return dict(zip(SHARDED, zip(configs, seen, strict=True), strict=True))


@pytest.mark.engines
@pytest.mark.parametrize("name", SHARDED)
def test_the_memory_plan_holds_for_shards_also_while_they_are_made(sharded, name):
    check_plan(*sharded[name])


def test_the_demo_learns(tmp_path):
    try:
        locate("EleutherAI/pythia-14m")
    except rankshift.InputError as error:
        pytest.skip(str(error))
    status, output = jobs.cli("demo", "steps=20", cwd=tmp_path, env=standin.environment(2))
    assert (status, f"on 2 x {standin.NAME}" in output) == (0, True), output
    lines = jobs.metrics(rankshift.load_config(tmp_path / "runs/demo/config.yaml"))
    print([round(line["reward"], 2) for line in lines])
    assert lines[0]["reward"] < 0.3
    assert mean(line["reward"] for line in lines[-5:]) > 0.8


@pytest.mark.long
def test_the_command_for_a_real_gpu_runs_to_its_end_on_one_stand_in(tmp_path):
    options = f"OPTIONS=--size tiny --output {tmp_path}/check.json"
    command = jobs.start("make", "test-gpu", options, cwd=jobs.ROOT, env=standin.environment(1))
    status, output = jobs.finish(command, timeout=900)
    assert status == 0, output
    found = json.loads((tmp_path / "check.json").read_text())
    assert found["device"] == standin.NAME
    for name, outcome in found["tests"].items():
        assert outcome == ("not installed" if "the_engines" in name else "passed")
    assert (found["job"]["ranks_per_gpu"], found["job"]["trainers"]) == (3, [1, 3, 2, 1])
    sides = {
        "training": ("rankshift", "transformers"),
        "host_activations": ("on the host", "on the GPU"),
        "decoding": ("rankshift", "generate"),
        "update": ("interleaved", "all on the CPU"),
    }
    for name, (ours, baseline) in sides.items():
        seconds = found[name]["seconds"]
        assert found[name]["speed_up"] == pytest.approx(seconds[baseline] / seconds[ours])
        # Both sides have computed the same thing, but for bfloat16's rounding.
        assert found[name]["deviation"] < 0.05
    # For each of 8 x 48 tokens: 6 for a weight, and 6 for half the square of 2 layers' attention.
    weights = 512 * 32 + 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 96)
    operations = 8 * 48 * 6 * (weights + 2 * 32 * 48)
    training = found["training"]
    counted = 1e12 * training["tflops"] * training["seconds"]["rankshift"]
    assert (training["flash"], counted) == (True, pytest.approx(operations, rel=0.03))
    assert found["decoding"]["rows"] == 32
    assert 0 < found["switch"]["seconds"] < found["seconds"]


def test_doctor_times_nccl_and_says_when_it_has_fallen_back_to_sockets():
    """Its tasks are started here as two nodes of two ranks. The stand-in's network is sockets."""
    code = """
import os, sys
from rankshift.launch.mpi_library import local_launcher
from rankshift.slurm import doctor

on_a_node = ["sh", "-c", 'SLURMD_NODENAME=n$((PMI_RANK / 2)) exec "$@"', "-"]
facts, links, error = doctor._probe([*local_launcher(), "-n", "4", *on_a_node], 1, os.environ)
for finding in doctor._links(links, 4, error):
    print(finding)
"""
    _, output = jobs.finish(jobs.start(sys.executable, "-c", code, env=standin.environment(2)))
    inside, between, remedy = output.splitlines()
    assert inside.startswith("ok    in a node      NCCL sums at ")
    assert between.startswith("FAIL  between nodes  NCCL sums at ")
    assert between.endswith("and has fallen back to sockets")
    assert "libfabric" in remedy
