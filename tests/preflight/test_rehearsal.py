"""The real trainer at full size, on fake tensors, with one answer of 32,000 tokens."""

import json
import subprocess
import sys

import pytest

import jobs

GIB = 2**30
# For each example: its parameters in billions, its layers, and the width of its queries.
CARDS = {
    "qwen_7b": (7.61, 28, 3584),
    "qwen_32b": (32.8, 64, 5120),
    "qwen_30b_a3b": (30.5, 48, 4096),
    "llama_70b": (70.6, 80, 8192),
}


def rehearse(*arguments):
    command = [sys.executable, jobs.ROOT / "benchmarks/rehearsal.py", "--json", *arguments]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    lines = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return {line["example"]: line for line in lines}


def check(figures):
    assert figures["parameters"] / 1e9 == pytest.approx(CARDS[figures["example"]][0], rel=0.005)
    assert figures["peak_bytes"] + figures["beside_the_pass_bytes"] <= 79 * GIB
    assert 1 <= figures["planned_bytes"] / figures["peak_bytes"] <= 1.1
    assert figures["pinned_bytes"] <= figures["planned_pinned_bytes"]
    assert figures["planned_host_bytes"] <= 470 * GIB


@pytest.fixture(scope="module")
def examples():
    return rehearse()


@pytest.mark.parametrize("name", CARDS)
def test_each_example_fits_80_gb_as_planned_and_moves_few_bytes(examples, name):
    figures = examples[name]
    check(figures)
    assert figures["received_bytes"] <= 6.5 * figures["parameters"]


def test_the_70b_example_trains_on_16_gpus(examples):
    assert examples["llama_70b"]["shards"] <= 16


def test_the_counts_are_those_of_the_textbook(examples):
    figures = examples["llama_70b"]
    billions, layers, queries = CARDS["llama_70b"]
    tokens = 32_768
    multiplied = 1e9 * billions - 128_256 * 8192
    forward = 2 * multiplied * tokens + 2 * layers * queries * tokens**2
    assert figures["flops"]["forward"] == pytest.approx(forward, rel=0.01)
    # The weights come twice and the gradients once, each in two bytes, and most from other ranks.
    assert figures["received_bytes"] > 5.5 * figures["parameters"]
    assert figures["pinned_bytes"] == pytest.approx(2 * layers * tokens * 8192, rel=0.01)


@pytest.mark.long
@pytest.mark.parametrize(
    "overrides",
    [
        ["reproducible=replay"],
        ["lora.rank=32", "train.kl_coef=0.1"],
        ["train.max_rank_tokens=8192"],
        pytest.param(["train.backend=deepspeed"], marks=pytest.mark.engines),
    ],
    ids=lambda overrides: overrides[0],
)
def test_the_plan_holds_under_other_settings(overrides):
    for figures in rehearse(*overrides).values():
        check(figures)


@pytest.mark.engines
def test_zero3_gathers_no_more_than_the_plan_has_room_for():
    check(rehearse("--example=qwen_7b", "train={backend: deepspeed, shards: 2}")["qwen_7b"])
