"""Cells on the stand-in GPU, which holds them to NCCL's rules and counts their memory."""

import pytest

import shard_ranks
from groups import group_of, sample_of
from rankshift.train.setup import TrainingSetup
from shard_ranks import Case, assert_same_bits

pytestmark = [pytest.mark.standin, pytest.mark.engines]
LONG = 1536


def two_answers(length):
    samples = [sample_of([7] * length, [-5.5] * length, reward=reward) for reward in (0.0, 1.0)]
    return [group_of([5, 6], samples)]


@pytest.fixture(scope="module")
def found(make_config, tmp_path_factory):
    def case(model, nodes, backend="torch", groups=None, **setup):
        settings = f"train={{backend: {backend}, micro_batch_tokens: 40}}", "reproducible=true"
        groups = groups or shard_ranks.made_up_groups()
        return Case(make_config(*settings, model=model), TrainingSetup(**setup), nodes, groups)

    def sized(length, **setup):
        return case("like_llama", "aaaa", groups=two_answers(length), shards=4, **setup)

    cases = {}
    for model, backend in (("qwen2", "deepspeed"), ("Qwen3-MoE", "torch")):
        cases[model, 1] = case(model, "a")
        cases[model, 4] = case(model, "aabb", backend, shards=4, activation_checkpointing="host")
    cases["long"] = sized(LONG)
    cases["split"] = sized(LONG, max_rank_tokens=LONG // 4 + 1, most_split_ranks=4)
    return shard_ranks.run(cases, tmp_path_factory.mktemp("cells"), on_gpu=True)


@pytest.mark.parametrize("model", ["qwen2", "Qwen3-MoE"])
def test_four_shards_with_activations_on_the_host_sum_the_bits_of_one_rank(found, model):
    assert_same_bits(found[model, 4], found[model, 1])


def test_a_sample_that_is_split_over_four_ranks_needs_at_most_35_percent_on_each(found):
    """The gathered layers and the gradients on their way count as well."""
    long, split = (max(found[name].pass_bytes) for name in ("long", "split"))
    print(f"each rank needs {split / long:.1%}")
    assert 0.2 * long < split < 0.35 * long


def test_a_trainer_that_sleeps_leaves_the_gpu_empty(found):
    # The rotary embedding's few frequencies stay.
    assert max(max(result.kept_bytes) for result in found.values()) < 2048
