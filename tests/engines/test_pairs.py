"""Real vLLM and DeepSpeed in jobs that resize at every step, against the one-process GRPO."""

import json
import re
from pathlib import Path
from statistics import mean

import pytest

import jobs
import rankshift
import reference
import slurm_cluster
import tiny

pytestmark = pytest.mark.engines
RESIZING = ("ranks={policy: scripted, script: [2, 1, 3]}", "checkpoint={every: 1, keep: 9}")
# Of the three ranks, one is spare.
TWO_SHARDS = ("train.shards=2", RESIZING[1])
THREE_SHARDS = ("train.shards=3", RESIZING[1])
VLLM, ZERO = "rollout.engine=vllm", "train.backend=deepspeed"
LORA = "lora={rank: 4, alpha: 8}", "train={learning_rate: 1e-2, kl_coef: 0.5}"
FIRST_DONE = "rollout={order: first_done, max_new_tokens: 30}", "rollout.temperature=0.3"
NGRAMS = (
    "rollout.engine_args.speculative_config={method: ngram, num_speculative_tokens: 3, "
    "prompt_lookup_min: 1, prompt_lookup_max: 2}"
)
CASES = {
    "torch, ZeRO-3": ("qwen2", ZERO, *RESIZING, "train={micro_batch_tokens: 20, kl_coef: 0.5}"),
    "torch, ZeRO-3, inner updates": ("llama", ZERO, *THREE_SHARDS, *tiny.INNER_UPDATES, "steps=2"),
    "torch, ZeRO-3, plain path": ("windowed", ZERO, *TWO_SHARDS, "steps=2"),
    "torch, FSDP2, inner updates": ("gpt2", *TWO_SHARDS, *tiny.INNER_UPDATES, "steps=2"),
    "vLLM, torch, tied": ("wide_tied", VLLM, *RESIZING, "rollout.temperature=0.7"),
    "vLLM, top-p": (
        "wide_tied",
        VLLM,
        *RESIZING,
        "rollout={temperature: 0.7, top_p: 0.8, top_k: 5}",
        "steps=2",
    ),
    "vLLM, ZeRO-3, untied": ("wide_untied", VLLM, ZERO, *RESIZING, "rollout.lag=0"),
    "vLLM, ZeRO-3, experts": ("Qwen3-MoE", VLLM, ZERO, *THREE_SHARDS, "steps=2"),
    "vLLM, FSDP2, first done": ("wide_untied", VLLM, *TWO_SHARDS, *FIRST_DONE),
    "vLLM, ZeRO-3, tools, LoRA": (
        "tools",
        VLLM,
        ZERO,
        *THREE_SHARDS,
        *tiny.WITH_TOOLS,
        *LORA,
        "steps=3",
    ),
    "vLLM, an agent": (
        "tools",
        VLLM,
        *RESIZING,
        f"agent={{function: {jobs.TESTS}/own_work/own_agents.py:of_every_kind}}",
        "agent.args.kind=committee",
        "rollout={prompts_per_step: 3, max_new_tokens: 80}",
        "steps=2",
    ),
    # Last, since vLLM's CPU build starts no other engine in a process that has imported numba.
    "vLLM, replay, n-grams": (
        "wide_tied",
        VLLM,
        *TWO_SHARDS,
        *FIRST_DONE,
        "reproducible=replay",
        NGRAMS,
    ),
}


@pytest.fixture(scope="module")
def runs(make_config, tmp_path_factory):
    runs = {n: make_config(tiny.STEADY_ADAM, *c[1:], model=c[0]) for n, c in CASES.items()}
    # Neither library may compile, or wait for a lock that a killed build has left.
    builds = tmp_path_factory.mktemp("builds")
    for name in ("deepspeed_shm_comm", "cpu_adam"):
        (builds / name).mkdir()
        (builds / name / "lock").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(builds))
        patch.setenv("CXX", "/no/compiler")
        jobs.run_together(3, runs.values(), timeout=400)
    return runs


@pytest.mark.parametrize("name", CASES)
def test_each_step_has_the_gradient_of_one_process_and_samples_of_the_right_version(runs, name):
    config, samples = runs[name], jobs.samples(runs[name])
    steps, versions = reference.replay(config, samples)
    reference.check_run(config, steps, versions, tolerance=1e-4, sampler_tolerance=1e-3)
    shards = config.train.shards
    # That row allows one token, so an agent cannot go on from its first answer.
    assert {sample["row"] for sample in samples if "lost" in sample} <= {5}
    if shards == "auto":
        jobs.check_script(config, [2, 1, 3, 2])
    else:
        assert {line["trainers"] for line in jobs.metrics(config)} == {shards}
    stale = []
    for sample in samples:
        own, other = (
            reference.logprobs(versions[sample["policy_version"] + n], sample) for n in (0, 1)
        )
        stale.append((own - other).abs().max().item())
    assert mean(stale) > 1e-2


def test_a_replay_of_vllms_samples_gives_the_same_bits_without_vllm(runs):
    alone = "ranks.workers=1", "train.shards=1"
    status, output = jobs.cli("reproduce", runs["vLLM, replay, n-grams"].output, *alone)
    assert (status, "the weights are the same bits" in output) == (0, True), output


def test_vllm_keeps_the_ratio_at_1_under_top_p_and_top_k(runs):
    assert jobs.metrics(runs["vLLM, top-p"])[0]["sampling/sampling_logp_difference/max"] < 1e-4
    model = reference.load_model(runs["vLLM, top-p"].model.name)
    for sample in jobs.samples(runs["vLLM, top-p"]):
        top = reference.distributions(model, sample).topk(5).indices.tolist()
        assert all(map(list.__contains__, top, sample["completion_ids"]))


def test_vllm_takes_turns_with_tools(runs):
    reference.check_tool_turns(runs["vLLM, ZeRO-3, tools, LoRA"])


LEAKS = """
import json, os, sys, psutil, torch, rankshift
from rankshift.worker import job

seen, save_if_due = [], job.Job._save_if_due

def watch(self, updates):
    me, groups = psutil.Process(), len(torch.distributed.distributed_c10d._world.pg_map)
    seen.append((me.memory_info().rss, me.num_fds(), me.num_threads(), groups))
    save_if_due(self, updates)

job.Job._save_if_due = watch
rankshift.run(sys.argv[1])
with open(f"{sys.argv[1]}.{os.environ['PMI_RANK']}.seen", "w") as file:
    json.dump(seen, file)
"""


@pytest.mark.long
@pytest.mark.parametrize("backend", ["torch", "deepspeed"])
def test_30_resizes_leak_no_memory_or_process_groups(make_config, backend):
    cells = "ranks.policy=colocated", f"train={{backend: {backend}, shards: 3}}"
    sizes = "rollout={prompts_per_step: 4, max_new_tokens: 2}", "offload.subgroup_size=auto"
    config = make_config(*cells, "steps=37", "scoring.processes=1", *sizes, model="wide_tied")
    status, output = jobs.finish(
        jobs.start_python(3, "-c", LEAKS, path := jobs.config_file(config))
    )
    assert (status, "Traceback" in output, "Warning" in output) == (0, False, False), output
    assert jobs.summary(config)["resizes"] > 3 * 30
    for rank in range(3):
        seen = json.loads(Path(f"{path}.{rank}.seen").read_text())
        memory, files, threads, groups = (b - a for a, b in zip(seen[6], seen[36], strict=True))
        print(f"rank {rank}: {memory=} {files=} {threads=} {groups=}")
        # One engine that stayed behind at each resize would add 30 MiB.
        assert memory < 12 * 2**20
        assert max(files, threads, groups) <= 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rollout.engine_args.max_model_length=9"], "Did you mean max_model_len?"),
        (["rollout.engine_args.tensor_parallel_size=2"], "set rollout.tensor_parallel"),
        (["rollout.tensor_parallel=3"], "does not divide the model's 4 heads"),
        (["rollout.engine_args.speculative_config={method: eagle}"], "has weights of its own"),
        (["rollout.engine_args.max_model_len=16"], "the model takes 1 to 15"),
        (
            ["model.name=UNSUPPORTED"],
            "does not support CodeGenForCausalLM. Use rollout.engine=torch",
        ),
    ],
)
def test_what_vllm_would_not_take_is_bad_input(make_config, tiny_model, overrides, message):
    overrides = [each.replace("UNSUPPORTED", str(tiny_model("codegen"))) for each in overrides]
    config = make_config(VLLM, *overrides, model="wide_tied")
    with pytest.raises(rankshift.InputError, match=re.escape(message)):
        rankshift.run(config)
    assert not Path(config.output).exists()


@pytest.mark.long
def test_a_gap_between_sampler_and_trainer_stops_the_run(make_config):
    other_model = "rollout.engine_args={hf_overrides: {rms_norm_eps: 1.0}}"
    config = make_config(VLLM, other_model, "ranks.workers=1", model="wide_tied")
    status, output = jobs.cli("run", jobs.config_file(config))
    assert (status, output.count("do not compute the same model")) == (1, 1), output


@pytest.mark.long
def test_vllm_with_zero3_learns_the_demo_task(tmp_path):
    status, output = jobs.finish(jobs.start(jobs.RANKSHIFT, "demo", VLLM, ZERO, cwd=tmp_path), 900)
    assert status == 0, output
    config = rankshift.load_config(tmp_path / "runs/demo/config.yaml")
    rewards = [line["reward"] for line in jobs.metrics(config)]
    assert rewards[0] < 0.3
    assert mean(rewards[-5:]) > 0.8


@pytest.mark.long
@pytest.mark.slurm
def test_vllm_with_zero3_trains_on_gsm8k_on_two_nodes(tmp_path):
    overrides = [f"output={tmp_path}/run", f"data.path={tiny.gsm8k()}", "steps=2", VLLM, ZERO]
    command = [jobs.RANKSHIFT, "submit", "--wait", "examples/gsm8k.yaml", *overrides]
    with slurm_cluster.running():
        job = jobs.start(*command, "rollout.lag=0", "rollout.prompts_per_step=2", cwd=jobs.ROOT)
        status, output = jobs.finish(job, 1200)
    assert status == 0, output
    for line in jobs.metrics(rankshift.load_config(tmp_path / "run/config.yaml")):
        assert line["grad_norm"] > 0
        assert line["sampling/sampling_logp_difference/max"] < 1e-3
