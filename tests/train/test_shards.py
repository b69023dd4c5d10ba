"""Trainers in cells give the gradient of one process, and the exact sum gives its very bits."""

from itertools import cycle

import pytest

import in_process
import reference
import shard_ranks
from rankshift.train.setup import TrainingSetup
from rankshift.train.totals import Totals
from shard_ranks import Case, assert_same_bits

BF16 = ("reproducible=true", "model.dtype=bfloat16")
SPLIT = {"max_rank_tokens": 24, "most_split_ranks": 4}
# By its name: the model, and the changes to its config.
SAME_BITS = {
    "tied": ("llama", BF16),
    "biases": ("qwen2", BF16),
    "experts": ("Qwen3-MoE", BF16),
    "KL and entropy": ("qwen3", (*BF16, "train={kl_coef: 0.1, entropy_coef: 0.05}")),
    "LoRA and KL": ("qwen2", (*BF16, "lora.rank=3", "train.kl_coef=0.1")),
    "padded, with sinks": ("gpt-oss", BF16),
    "two calls in a pass": ("Phi-3 with LongRoPE", BF16),
    "fp32": ("gpt2", ("reproducible=true",)),
}
# The models take turns at these, since each pair costs seconds.
CELLS = [
    ("aaaa", {"shards": 2}),
    ("aaa", {"shards": 3, "activation_checkpointing": True}),
    ("aabb", {"shards": 4, "activation_checkpointing": "host"}),
]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("torch", id="FSDP2"),
        pytest.param("deepspeed", id="ZeRO-3", marks=pytest.mark.engines),
    ],
)
def results(request, make_config, tmp_path_factory):
    def case(model, overrides, nodes="a", backend=request.param, **setup):
        common = (f"train.backend={backend}", "train.micro_batch_tokens=40")
        return Case(make_config(*common, *overrides, model=model), TrainingSetup(**setup), nodes)

    cases = {}
    for (name, (model, overrides)), (nodes, setup) in zip(SAME_BITS.items(), cycle(CELLS)):
        cases[name, "whole"] = case(model, overrides, backend="torch")
        cases[name, "in a cell"] = case(model, overrides, nodes, **setup)
    cases["tied", "a sum on the host"] = case("llama", BF16, "aaa", shards=3, host_sum_fraction=0.5)
    cases["fp32", "summed on each node"] = case(*SAME_BITS["fp32"], "aaabbb", shards=6)
    for model in ("llama", "Qwen3-MoE", "DeepSeek-V3"):
        cases[model, "split"] = case(model, (), "aabb", shards=4, **SPLIT)
    pairs = SPLIT | {"most_split_ranks": 2}
    recomputed = pairs | {"activation_checkpointing": "host"}
    cases["pairs", 2] = case("Qwen3-MoE", BF16, "aaaa", shards=2, **pairs)
    cases["pairs", 4] = case("Qwen3-MoE", BF16, "aaaa", shards=4, **recomputed)
    found = shard_ranks.run(cases, tmp_path_factory.mktemp("cells"))
    return cases, found


@pytest.mark.parametrize("name", SAME_BITS)
def test_any_cell_sums_the_bits_of_one_rank(results, name):
    _, found = results
    cells = [result for key, result in found.items() if key[0] == name and key[1] != "whole"]
    assert cells
    for result in cells:
        assert_same_bits(result, found[name, "whole"])


def test_split_samples_give_the_same_bits_in_any_cell(results):
    _, found = results
    assert_same_bits(found["pairs", 4], found["pairs", 2])


@pytest.mark.parametrize("model", ["llama", "Qwen3-MoE", "DeepSeek-V3"])
def test_sharded_and_split_the_gradient_is_that_of_a_plain_pass(results, tiny_model, model):
    cases, found = results
    groups = cases[model, "split"].groups
    tokens = sum(sample.trained_tokens for group in groups for sample in group.samples)
    gradient = {name: values / tokens for name, values in found[model, "split"].gradient.items()}
    expected = in_process.expected_gradient(tiny_model(model), groups)
    assert reference.distance(gradient, expected) < 1e-5
    totals = Totals.merge(found[model, "split"].totals)
    assert totals.tokens == tokens
    if totals.loads is not None:
        assert set(totals.loads.sum(axis=1)) == {2 * tokens}


def test_the_made_up_samples_are_split_in_each_way():
    setup = TrainingSetup(**SPLIT)
    groups = shard_ranks.made_up_groups()
    lengths = [len(group.prompt_ids) + len(each) for group in groups for each in group.sequences]
    assert set(map(setup.ranks_for, lengths)) == {1, 2, 4}
