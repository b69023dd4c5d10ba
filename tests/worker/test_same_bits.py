"""With `reproducible: true`, no worker count, policy or restart changes a bit."""

import hashlib
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import jobs
import rankshift
import tiny

SETTINGS = (
    "reproducible=true",
    "rollout.max_new_tokens=3",
    f"rewards=[{tiny.REWARDS}:checksum, {tiny.REWARDS}:noise]",
)
IDEAS = jobs.TESTS / "own_work/ideas.py"
LESS_MEMORY = [
    "train={micro_batch_tokens: 9, activation_checkpointing: true}",
    "rollout.max_sequences=3",
]


def policies(workers):
    yield ["ranks.policy=elastic"]
    if workers > 2:
        yield ["ranks.policy=colocated"]
        yield ["ranks.policy=scripted", f"ranks.script=[1, {workers}, {(workers + 1) // 2}]"]
    for trainers in range(1, workers):
        yield ["ranks.policy=static", f"ranks.trainers={trainers}"]


@pytest.fixture(scope="module")
def runs(make_config, tmp_path_factory):
    def make(*overrides):
        return make_config(*SETTINGS, "steps=6", *overrides)

    def until(steps, config):
        return rankshift.load_config(config, [f"steps={steps}"])

    rows = tmp_path_factory.mktemp("rows") / "rows.csv"
    rows.write_text("prompt,completion\n" + "".join(f"{n}:,{'ab' * n}.\n" for n in range(13)))
    supervised = ("reproducible=true", "train.loss=sft", f"data.path={rows}", f"eval.path={rows}")

    runs = {n: [make(*policy) for policy in policies(n)] for n in (1, 2, 3)}
    runs |= {
        "seed": make("seed=1"),
        "small chunks": make("offload.subgroup_size=1024"),
        "one chunk": make("offload.subgroup_size=auto"),
        "resumed": make(),
        "own policy": make(f"ranks.policy={jobs.ROOT}/examples/policy.py:StayWhileBusy"),
        "short of memory": make("reproducible=false"),
        "emulated": make("offload={gpu_fraction: 0.6, residents: 1}"),
        "emulated, alone": make("offload={gpu_fraction: 0.6, residents: 2}"),
        "by lot": make(f"train={{advantage: {IDEAS}:by_lot, micro_batch_tokens: 1}}"),
        "damaged": make("checkpoint.every=2"),
        "supervised": make_config(*supervised),
        "supervised, resumed": make_config(*supervised),
    }
    halves = until(5, runs["damaged"]), until(2, runs["short of memory"])
    jobs.run_together(2, [*runs[2], until(2, runs["resumed"]), *halves])
    newest = Path(runs["damaged"].output, "checkpoints/step-000005/rank-00001.safetensors")
    newest.write_bytes(newest.read_bytes()[:-1] + b"?")
    shutil.rmtree(Path(runs["damaged"].output, "model"))
    three = [
        until(3, runs["resumed"]),
        runs["small chunks"],
        runs["damaged"],
        runs["own policy"],
        runs["by lot"],
        rankshift.load_config(runs["short of memory"], LESS_MEMORY),
        until(4, runs["emulated"]),
        until(2, runs["supervised, resumed"]),
    ]
    runs["output"] = jobs.run_together(3, [*runs[3], *three])
    alone = ("seed", "one chunk", "resumed", "emulated", "emulated, alone")
    alone += ("supervised", "supervised, resumed")
    jobs.run_together(1, [*runs[1], *map(runs.get, alone)])
    return runs


@pytest.mark.parametrize("workers", [1, 2, 3, pytest.param(5, marks=pytest.mark.long)])
def test_every_policy_and_worker_count_learns_the_same_bits(runs, make_config, workers):
    if workers not in runs:
        runs[workers] = [make_config(*SETTINGS, "steps=6", *policy) for policy in policies(workers)]
        jobs.run_together(workers, runs[workers])
    for config in runs[workers]:
        assert jobs.read(config, "manifest.json")["hardware"]["workers"] == workers
        assert jobs.learned(config) == jobs.learned(runs[1][0]), config.ranks


def test_a_policy_of_ones_own_moves_ranks_and_changes_no_bit(runs):
    config = runs["own policy"]
    assert jobs.learned(config) == jobs.learned(runs[1][0])
    assert "has no work" in Path(config.output, "logs/schedule.jsonl").read_text()
    status, table = jobs.cli("simulate", config.output)
    assert (status, "policy.py:StayWhileBusy" in table) == (0, True), table


def test_an_advantage_that_never_answers_alike_is_cut_alike_by_scorer_and_trainer(runs):
    """Otherwise a trainer would be sent for a micro-batch that it does not find."""
    assert sum(line["grad_norm"] > 0 for line in jobs.metrics(runs["by lot"])) == 6


def test_a_run_resumes_with_settings_that_need_less_memory(runs):
    assert runs["output"].count("resuming after 2 steps") == 2
    found, expected = (jobs.metrics(run)[-1] for run in (runs["short of memory"], runs[1][0]))
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)


def test_another_seed_learns_other_bits(runs):
    assert jobs.learned(runs["seed"])[0] != jobs.learned(runs[1][0])[0]


def test_a_static_split_changes_no_role(runs):
    resizes = {config.ranks.policy: jobs.summary(config)["resizes"] for config in runs[3]}
    assert resizes.pop("static") == 0
    assert all(resizes.values())


@pytest.mark.parametrize("name", ["small chunks", "one chunk"])
def test_the_size_of_a_transfer_changes_no_bit(runs, name):
    assert jobs.learned(runs[name])[0] == jobs.learned(runs[1][0])[0]


@pytest.mark.parametrize("name", ["emulated", "emulated, alone"])
def test_an_update_shared_with_an_emulated_gpu_changes_no_bit(runs, name):
    assert jobs.learned(runs[name]) == jobs.learned(runs[1][0])
    assert jobs.read(runs[name], "manifest.json")["gpu_fraction"] == 0.6
    events = jobs.read(runs[name], "trace.json")["traceEvents"]
    last = [event["args"] for event in events if event["name"] == "update"][-1]
    assert 0 < last["resident_share"] < last["gpu_share"] < 1


def test_resuming_on_other_worker_counts_gives_the_unbroken_run(runs):
    assert jobs.learned(runs["resumed"]) == jobs.learned(runs[1][0])
    events = jobs.read(runs["resumed"], "trace.json")["traceEvents"]
    assert sum(event["name"] == "update" for event in events) == 2 * 2 + 3 * 1 + 1 * 3
    kept = sorted(path.name for path in Path(runs["resumed"].output, "checkpoints").iterdir())
    assert kept == ["step-000003", "step-000006"]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(runs):
    assert runs["output"].count("fails its checksum") == 1
    assert "resuming after 4 steps" in runs["output"]
    aside = Path(runs["damaged"].output, "damaged-1")
    assert (aside / "step-000005/rank-00001.safetensors").read_bytes().endswith(b"?")
    results = {"step-000005", "step-000004.h5", "metrics.jsonl", "summary.json"}
    assert {path.name for path in aside.iterdir()} == results
    assert len((aside / "metrics.jsonl").read_text().splitlines()) == 5
    assert jobs.learned(runs["damaged"]) == jobs.learned(runs[1][0])


def test_the_hash_is_that_of_the_exported_tensors(runs):
    tensors = load_file(Path(runs[1][0].output, "model/model.safetensors"))
    content = b"".join(name.encode() + tensors[name].tobytes() for name in sorted(tensors))
    assert jobs.summary(runs[1][0])["weights_sha256"] == hashlib.sha256(content).hexdigest()


def test_a_finished_run_is_left_untouched(runs):
    before = jobs.snapshot(runs[2][0].output)
    status, output = jobs.cli("run", jobs.config_file(runs[2][0]))
    assert (status, output.splitlines()[-1]) == (0, f"results are in {runs[2][0].output}")
    assert jobs.snapshot(runs[2][0].output) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["train.learning_rate=0.5"], "holds a run with train.learning_rate=0.001"),
        (["steps=9", "seed=3"], "holds a run with seed=0"),
        (["steps=2"], "already holds 6"),
        (["steps=9", "ranks.threads=2"], "That would change its bits"),
        (["steps=9", "train.micro_batch_tokens=9"], "That would change its bits"),
    ],
)
def test_a_resume_that_would_change_the_run_is_refused(runs, changes, message):
    before = jobs.snapshot(runs[2][0].output)
    with pytest.raises(rankshift.InputError, match=message):
        rankshift.run(rankshift.load_config(runs[2][0], changes))
    assert jobs.snapshot(runs[2][0].output) == before


def test_supervised_training_on_three_workers_and_then_on_one_gives_the_bits_of_one(runs):
    resumed = runs["supervised, resumed"]
    assert jobs.learned(resumed) == jobs.learned(runs["supervised"])
    assert [line["trainers"] for line in jobs.metrics(resumed)[1:]] == [3, 1, 1]
