"""What the memory plan chooses for `shards`, the checkpointing and the split of long samples."""

import random

import pytest

import jobs
import large
import rankshift
from rankshift import InputError
from rankshift.commands.reproduce import reproduce
from rankshift.models.shape import Shape
from rankshift.preflight import replay
from rankshift.preflight.fewer_ranks import for_remaining_ranks
from rankshift.preflight.memory_parts import Machine
from rankshift.preflight.memory_plan import MemoryPlan
from rankshift.preflight.resume import Resume
from rankshift.storage import files
from rankshift.storage.run_folder import RunFolder
from rankshift.train.setup import TrainingSetup

GIB = 2**30
THINKING = "data.max_prompt_tokens=768", "rollout.max_new_tokens=32000"
# With its prompt, 2^18 tokens. One layer of the 70B model keeps 81 GiB of them.
VERY_LONG = "data.max_prompt_tokens=1024", "rollout.max_new_tokens=261120"
FOUR_TO_AN_ENGINE = "rollout={engine: vllm, tensor_parallel: 4}"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return large.save_all(tmp_path_factory)


@pytest.fixture
def plan(models, make_config):
    """Gives the plan for nodes of four 80 GB GPUs."""

    def make(name, workers, *overrides, host_gib=470, kept_split=None):
        machine = Machine(workers, max(1, workers // 4), True, 79 * GIB, host_gib * GIB)
        shape = Shape.read(models[name])
        return MemoryPlan(make_config(*overrides), shape, machine, kept_split=kept_split)

    return make


@pytest.mark.parametrize(
    ("name", "workers", "overrides", "shards", "checkpointing"),
    [
        ("1.5b", 8, (), 1, False),
        # 42 GiB of weights and sum, and 6 GiB of each layer.
        ("7b", 8, THINKING, 1, True),
        # 183 GiB of weights and sum leave three GPUs no room, and the layers' inputs are 20 GiB.
        ("32b", 32, THINKING, 4, "host"),
        ("32b", 32, (*THINKING, "train.activation_checkpointing=true"), 8, True),
        # With an exact sum it is 71 GiB. Gathering is faster than a sum on the host.
        ("7b", 8, (*THINKING, "reproducible=true"), 2, True),
        # Twelve would do, but leave four ranks spare.
        ("70b", 64, (*THINKING, FOUR_TO_AN_ENGINE, "rollout.lag=0"), 16, "host"),
        ("70b", 60, (*THINKING, FOUR_TO_AN_ENGINE, "rollout.lag=0"), 12, "host"),
        # Eight would leave four ranks spare, and 28 would make a single cell.
        ("32b", 28, (*THINKING, "reproducible=true"), 7, "host"),
    ],
)
def test_the_fewest_shards_fit_with_the_cheapest_checkpointing(
    plan, name, workers, overrides, shards, checkpointing
):
    setup = plan(name, workers, *overrides).setup
    assert (setup.shards, setup.activation_checkpointing) == (shards, checkpointing)
    assert (setup.host_sum_fraction, setup.max_rank_tokens) == (0, None)


def test_the_host_takes_inputs_and_sums_only_where_it_has_room(plan):
    """A node has 201 GiB in any case. The inputs are 160, and the sums of 16 shards are 66."""
    setups = [plan("70b", 64, *THINKING, "rollout.lag=0", host_gib=gib).setup for gib in (470, 400)]
    assert [setup.activation_checkpointing for setup in setups] == ["host", "host"]
    assert [setup.may_leave_in_mid_step for setup in setups] == [True, False]
    small = plan("70b", 64, *THINKING, "rollout.lag=0", host_gib=300).setup
    assert small.activation_checkpointing is True


@pytest.mark.parametrize("trainers", range(3, 16))
def test_a_zero3_config_runs_with_any_static_count_of_trainers_that_holds_the_model(plan, trainers):
    ranks = f"ranks={{policy: static, trainers: {trainers}}}"
    found = plan("32b", 16, "train={backend: deepspeed, activation_checkpointing: true}", ranks)
    found.check()
    assert trainers % found.setup.shards == 0


def test_where_nothing_fits_by_the_estimates_the_nearest_starts_with_a_warning(plan, warnings):
    engine = FOUR_TO_AN_ENGINE, "rollout.lag=0"
    found = plan("70b", 64, *THINKING, "train.activation_checkpointing=true", *engine)
    found.check()
    assert found.setup.shards == 64
    assert warnings[0].endswith("or set train.activation_checkpointing=auto.")


def test_a_cpu_with_room_shards_only_when_told_to(models, make_config):
    def setup(host_gib, *overrides):
        machine = Machine(4, 1, has_gpus=False, host_bytes=host_gib * GIB)
        return MemoryPlan(make_config(*overrides), Shape.read(models["1.5b"]), machine).setup

    assert setup(1000, *THINKING, "train.backend=deepspeed").max_rank_tokens is None
    assert setup(1000) == TrainingSetup()
    assert setup(1000, "train.shards=3") == TrainingSetup(shards=3)


def test_a_reproducible_runs_split_follows_from_nothing_that_a_resume_may_change(plan):
    rng = random.Random(0)
    splits = set()
    for _ in range(12):
        setup = plan(
            "70b",
            rng.choice([32, 48, 64, 512]),
            *VERY_LONG,
            "reproducible=true",
            f"train.shards={rng.choice(['auto', 16, 32])}",
            f"train.backend={rng.choice(['torch', 'deepspeed'])}",
            f"train.activation_checkpointing={rng.choice(['auto', 'true', 'host'])}",
            host_gib=rng.choice([300, 2000]),
        ).setup
        assert setup.shards % setup.most_split_ranks == 0
        splits.add((setup.max_rank_tokens, setup.most_split_ranks))
    assert splits == {(2**16, 4)}


def test_auto_splits_less_where_it_must_unless_that_would_change_the_bits(plan):
    assert plan("70b", 64, *VERY_LONG, "train.shards=18").setup.most_split_ranks == 2
    assert plan("70b", 64, *VERY_LONG, "train.max_rank_tokens=null").setup.max_rank_tokens is None
    with pytest.raises(InputError, match=r"a multiple of 4, and train\.shards is 18"):
        plan("70b", 64, *VERY_LONG, "train.shards=18", "reproducible=true")


def test_a_named_split_is_obeyed_or_refused_with_the_reason(plan, tiny_model, make_config):
    setup = plan("7b", 8, *THINKING, "train.max_rank_tokens=8192").setup
    assert (setup.max_rank_tokens, setup.most_split_ranks, setup.shards) == (8192, 4, 4)
    with pytest.raises(InputError, match=r"8 ranks.* 28 attention heads.* Raise it to 8192"):
        plan("7b", 8, *THINKING, "train.max_rank_tokens=8191")
    with pytest.raises(InputError, match=r"multiple of 4, and train\.shards is 2"):
        plan("7b", 8, *THINKING, "train={max_rank_tokens: 8192, shards: 2}")
    with pytest.raises(InputError, match="multiple of 4, and this job has no such number"):
        plan("7b", 2, *THINKING, "train.max_rank_tokens=8192")
    windowed = Shape.read(tiny_model("windowed"))
    with pytest.raises(InputError, match=r"cannot be split, since it has .*sliding"):
        MemoryPlan(make_config("train.max_rank_tokens=8"), windowed, Machine(2, 1, False))


def store(config, **facts):
    """Leave a folder as a job does that has finished."""
    folder = RunFolder(config.output)
    folder.checkpoint(config.steps).mkdir(parents=True)
    hardware = {"nodes": 1, "workers": 1, "device": "cpu"}
    facts |= {"versions": {"rankshift": ""}, "threads": 1, "hardware": hardware}
    folder.write_manifest(facts | {"sha256": {"model": {}, "data": ""}}, config)
    files.write_json(folder.summary, {"steps": config.steps, "weights_sha256": ""})
    return folder


@pytest.mark.parametrize(
    ("stored", "expected"),
    [({"max_rank_tokens": 20_000, "most_split_ranks": 2}, (20_000, 2)), ({}, (None, 1))],
)
def test_a_resume_a_replay_and_a_reproduction_split_as_the_run_did(
    plan, make_config, stored, expected
):
    settings = (*THINKING, "reproducible=replay")
    config = make_config(*settings, "train.shards=2")
    folder = store(config, **stored)
    resume = Resume(rankshift.load_config(config, ["train={shards: 4, backend: deepspeed}"]))
    resume.check_settings()
    again = make_config(*settings, f"rollout.replay_from={folder.root}")
    for split in (resume.earlier_split, replay.split_of_source(again)):
        setup = plan("7b", 8, *settings, kept_split=split).setup
        assert (setup.max_rank_tokens, setup.most_split_ranks) == expected
    with pytest.raises(InputError, match="would change its bits"):
        Resume(rankshift.load_config(config, ["train.max_rank_tokens=9"])).check_settings()

    def run(repeated, code):
        raise InputError(f"{repeated.train.max_rank_tokens} and {repeated.train.shards}")

    with pytest.raises(InputError, match=f"^{expected[0]} and auto$"):
        reproduce(folder.root, [], False, run)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.shards=16"], "train.shards is 16, so a cell has 16 ranks, and this job has 8"),
        (["train.shards=3", FOUR_TO_AN_ENGINE], "tensor_parallel is 4, so a cell has 12 ranks"),
        (["train.shards=4", "ranks={policy: static, trainers: 6}"], "does not divide 6 trainers"),
        (["train.shards=3", "ranks={policy: scripted, script: [3, 8]}"], "divide 8 trainers"),
    ],
)
def test_cells_that_the_job_cannot_have_are_refused_before_it_starts(
    make_config, overrides, message
):
    with pytest.raises(InputError, match=message):
        make_config(*overrides).check_split(8)


def test_after_a_lost_node_named_trainers_are_scaled_by_whole_cells(monkeypatch, tmp_path):
    def remaining(ranks, *overrides):
        monkeypatch.setenv("RANKSHIFT_FULL_SIZE", "16 64")
        monkeypatch.setattr("rankshift.preflight.fewer_ranks.launched_tasks", lambda: ranks)
        smaller = for_remaining_ranks(rankshift.load_config(config, overrides))
        smaller.check_split(ranks)
        return smaller.ranks.policy, smaller.ranks.trainers

    static = "ranks={policy: static, trainers: 32}", f"output={tmp_path}"
    config = rankshift.load_config(jobs.ROOT / "examples/llama_70b.yaml", static)
    store(config, shards=16)
    assert remaining(60, "train.shards=8") == ("static", 24)
    assert remaining(60) == ("static", 16)
    assert remaining(16) == remaining(12) == ("elastic", None)
    with pytest.raises(InputError, match="12 of 64 ranks are left, and a cell has 16"):
        remaining(12, "train.shards=16")
