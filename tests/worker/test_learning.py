"""Real jobs on real ranks, compared with the one-process GRPO of reference.py."""

import json
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from transformers import AutoTokenizer

import jobs
import reference
import tiny

EVERY_STEP = ("checkpoint.every=1", "checkpoint.keep=9")
RESIZING = ("ranks.policy=scripted", "ranks.script=[1,3,2]", "steps=6", *EVERY_STEP)
ADVANTAGE = f"{jobs.ROOT}/examples/advantage.py:above_median"
CASES = {
    "lag 0": ("llama", *RESIZING, "rollout.lag=0", "train.weight_decay=0.1"),
    "lag 1": ("llama", *RESIZING, "rollout.lag=1", "train.max_grad_norm=0.1"),
    "lag 2": ("qwen2", *RESIZING, "rollout.lag=2", "train.micro_batch_tokens=1"),
    "fixed point": ("gpt_neox", *RESIZING, "reproducible=true", "rollout.temperature=0.7"),
    "high rate": ("llama", *RESIZING, "train.learning_rate=5e-3"),
    "own advantage": ("llama", *EVERY_STEP, f"train.advantage={ADVANTAGE}"),
    "emulated GPU": ("llama", *RESIZING, "offload.residents=1"),
    "plain path": ("windowed", *RESIZING, "train.activation_checkpointing=true"),
    "elastic": ("gpt2", *EVERY_STEP, "rollout.prompts_per_step=16", "rollout.max_sequences=6"),
    "1 x 2 on 3": (
        "llama",
        *RESIZING,
        "rollout.prompts_per_step=1",
        "rollout.samples_per_prompt=2",
    ),
    "5 x 3 on 4": ("llama", *EVERY_STEP, "ranks.policy=scripted", "ranks.script=[4]"),
}


@pytest.fixture(scope="module")
def runs(make_config):
    runs = {name: make_config(*case[1:], model=case[0]) for name, case in CASES.items()}
    runs["no variance"] = make_config(f"rewards={tiny.REWARDS}:constant", "train.weight_decay=0.5")
    runs["bfloat16"] = make_config(
        f"rewards={tiny.REWARDS}:low_ids",
        "model.dtype=bfloat16",
        "train.learning_rate=3e-2",
        "rollout.lag=0",
        "rollout.samples_per_prompt=8",
        "steps=14",
    )
    jobs.run_together(4, runs.values())
    return runs


@pytest.fixture(scope="module")
def replayed(runs):
    return cache(lambda name: reference.replay(runs[name], jobs.samples(runs[name])))


@pytest.mark.parametrize("name", CASES)
def test_each_step_has_the_gradient_of_one_process_and_samples_of_the_right_version(
    runs, replayed, name
):
    reference.check_run(runs[name], *replayed(name))


@pytest.mark.parametrize("name", ["lag 0", "lag 1"])
def test_a_script_resizes_at_every_step(runs, name):
    assert [line["trainers"] for line in jobs.metrics(runs[name])] == [1, 3, 2, 1, 3, 2]
    assert jobs.summary(runs[name])["resizes"] >= 6


def test_a_neighbouring_version_would_have_been_noticed(runs, replayed):
    sample, (_, versions) = jobs.samples(runs["high rate"])[-1], replayed("high rate")
    other = reference.logprobs(versions[sample["policy_version"] + 1], sample)
    assert sample["logprobs"] != pytest.approx(other.tolist(), abs=1e-2)


@pytest.mark.parametrize("name", CASES)
def test_no_sample_is_lost_or_repeated(runs, name):
    config, samples = runs[name], jobs.samples(runs[name])
    groups, size = config.rollout.prompts_per_step, config.rollout.samples_per_prompt
    assert [(sample["step"], sample["sample"]) for sample in samples] == [
        (step, n) for step in range(config.steps) for _ in range(groups) for n in range(size)
    ]
    uses = Counter(sample["row"] for sample in samples[::size])
    assert max(uses.values()) - min(uses.values()) <= 1
    assert jobs.summary(config)["samples"] == len(samples)


def test_a_rows_own_limit_overrides_the_setting(runs):
    samples = jobs.samples(runs["lag 0"])
    assert {len(sample["completion_ids"]) for sample in samples if sample["row"] == 5} == {1}
    assert max(len(sample["completion_ids"]) for sample in samples) == 10


@pytest.mark.parametrize("name", ["lag 0", "lag 2", "fixed point", "elastic"])
def test_the_exported_model_gives_the_logits_of_one_process(runs, replayed, name):
    exported, expected = reference.load_model(f"{runs[name].output}/model"), replayed(name)[1][-1]
    ids = AutoTokenizer.from_pretrained(f"{runs[name].output}/model")("a b c", return_tensors="pt")
    assert torch.allclose(exported(**ids).logits, expected(**ids).logits, atol=1e-4)
    is_tied = exported.get_output_embeddings().weight is exported.get_input_embeddings().weight
    assert is_tied == (CASES[name][0] in ("llama", "gpt2"))


def test_the_export_keeps_the_names_that_the_model_was_saved_under(runs):
    config = runs["fixed point"]
    before, after = (
        safe_open(f"{folder}/model.safetensors", "pt").keys()
        for folder in (config.model.name, f"{config.output}/model")
    )
    assert "embed_out.weight" in after
    assert before == after


def test_a_step_without_variance_runs_adamw_on_a_zero_gradient(runs):
    config = runs["no variance"]
    assert {(m["trainers"], m["grad_norm"], m["loss"]) for m in jobs.metrics(config)} == {(0, 0, 0)}
    start = dict(reference.load_model(config.model.name).named_parameters())
    decayed = {name: weight * (1 - 1e-3 * 0.5) ** 4 for name, weight in start.items()}
    assert reference.distance(jobs.saved(config, 4, "master"), decayed) < 1e-6


def test_the_reward_rises_in_bfloat16(runs):
    rewards = [line["reward"] for line in jobs.metrics(runs["bfloat16"])]
    assert rewards[0] < 0.5
    assert rewards[-1] > 0.75


def test_the_summary_agrees_with_the_trace(runs):
    summary = jobs.summary(runs["lag 1"])
    events = jobs.read(runs["lag 1"], "trace.json")["traceEvents"]
    names = Counter(event["name"] for event in events)
    assert names.keys() == {"generate", "train", "update", "switch", "checkpoint"}
    assert (names["update"], names["switch"]) == (4 * 6, summary["resizes"])
    wall_us = max(event["ts"] + event["dur"] for event in events if event["name"] == "update")
    busy_us = sum(e["dur"] for e in events if e["name"] in ("generate", "train", "update"))
    assert summary["wall_seconds"] == pytest.approx(wall_us / 1e6, abs=1e-3)
    assert summary["busy_fraction"] == pytest.approx(busy_us / (4 * wall_us), abs=1e-3)


def test_every_move_is_logged_with_its_reason_and_timed_in_parts(runs):
    log = Path(runs["elastic"].output, "logs/schedule.jsonl").read_text().splitlines()
    moves = [move for line in log for move in json.loads(line)["moves"]]
    events = jobs.read(runs["elastic"], "trace.json")["traceEvents"]
    switches = [event for event in events if event["name"] == "switch"]
    assert Counter(move["rank"] for move in moves) == Counter(event["tid"] for event in switches)
    assert moves
    assert all(move["reason"] for move in moves)
    parts = ("swap_out", "release", "load")
    assert switches[0]["args"].keys() == {"step", *(f"{part}_seconds" for part in parts)}


@pytest.mark.parametrize("name", ["elastic", "no variance"])
def test_a_real_run_can_be_reported_and_simulated(runs, name):
    output = runs[name].output
    assert jobs.cli("report", output) == (0, f"wrote {output}/report.html\n")
    assert (
        f"{jobs.summary(runs[name])['resizes']} role changes"
        in Path(output, "report.html").read_text()
    )
    status, table = jobs.cli("simulate", output)
    assert (status, table.count("static")) == (0, 3)
