"""The example's episode on two nodes: turns and groups travel, and each node archives its own."""

import json
import shutil
from pathlib import Path

import h5py
import pytest

import jobs
import rankshift
import reference
import scripted
import tiny
from rankshift.storage.run_folder import RunFolder

pytestmark = pytest.mark.engines
# Rank 0 is alone on its node. It notes the size of each message that its hub gets or sends.
ON_TWO_NODES = """
import json, os, pickle, sys
os.environ["SLURMD_NODENAME"] = "abb"[int(os.environ["PMI_RANK"])]
import rankshift
from rankshift.comm import mail, node_store

def note(value):
    has_tokens.append(b"numpy" in pickle.dumps(value))
    return value

def close(store, close=node_store.NodeStore.close):
    left.append(os.fstat(store._files[store._rank]).st_blocks)
    close(store)

receive, send, send_errand = mail.HubMail.receive, mail.HubMail.send, mail.HubMail.send_errand
mail.HubMail.receive = lambda self, *given: note(receive(self, *given))
mail.HubMail.send = lambda self, rank, message: send(self, rank, note(message))
mail.HubMail.send_errand = lambda self, rank, errand: send_errand(self, rank, note(errand))
node_store.NodeStore.close = close
for path in sys.argv[1:]:
    has_tokens, left = [], []
    rankshift.run(path)
    with open(f"{path}.{os.environ['PMI_RANK']}", "w") as file:
        json.dump({"has_tokens": has_tokens, "left": left}, file)
"""
STEPS = 3


@pytest.fixture(scope="module")
def runs(make_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    data = folder / "sums.csv"
    data.write_text("prompt,flat\n" + "".join(f"Sum {n}?,\n" for n in range(6)))
    common = (
        f"model.name={scripted.save_model(scripted.SCRIPTS['JSON'], folder / 'model')}",
        f"data.path={data}",
        f"rollout.episode={jobs.ROOT}/examples/critique.py:answer_twice",
        "rollout={prompts_per_step: 4, samples_per_prompt: 3, max_new_tokens: 300}",
        "train={loss: grpo, learning_rate: 1e-5, micro_batch_tokens: 300}",
        "checkpoint={every: 1, keep: 9}",
        f"steps={STEPS}",
        tiny.STEADY_ADAM,
    )
    same_bits = (*common, "reproducible=true", f"eval={{path: {data}, every: 2}}")
    judge = tiny.save_classifier("llama", folder / "judge")
    runs = {
        "alone": make_config(*same_bits),
        "spread": make_config(*same_bits, "ranks={policy: scripted, script: [2, 1, 3]}"),
        "resumed": make_config(*same_bits),
        "first done": make_config(
            *common,
            "reproducible=replay",
            "rollout={order: first_done, drop_flat_groups: true}",
            f"rewards=[{tiny.REWARDS}:checksum, {{model: {judge}}}]",
            f"train.teacher={folder / 'model'}",
        ),
    }
    source = runs["first done"].output
    replay = [f"output={folder}/replay", f"rollout.replay_from={source}"]
    runs["replay"] = rankshift.load_config(runs["first done"], replay)
    begun = rankshift.load_config(runs["resumed"], ["steps=2"])
    spread = [runs["spread"], begun, runs["first done"], runs["replay"]]
    paths = list(map(jobs.config_file, spread))
    status, output = jobs.finish(jobs.start_python(3, "-c", ON_TWO_NODES, *paths), 400)
    assert status == 0, output
    runs["seen"] = [json.loads(Path(f"{p}.{n}").read_text()) for p in paths for n in range(3)]
    # As if the job had been lost after the last step's archive, and before its checkpoint.
    shutil.rmtree(jobs.checkpoint(begun, 2))
    RunFolder(begun.output).summary.unlink()
    jobs.run_together(1, [runs["alone"], runs["resumed"]])
    return runs


def test_the_bits_are_those_of_one_worker_also_after_going_on_with_fewer_nodes(runs):
    assert jobs.learned(runs["spread"]) == jobs.learned(runs["alone"])
    assert jobs.learned(runs["resumed"]) == jobs.learned(runs["alone"])
    assert jobs.samples(runs["spread"], "eval") == jobs.samples(runs["alone"], "eval")
    parts = Path(runs["resumed"].output).glob("trajectories/parts/step-*")
    assert {path.name.partition(".")[0] for path in parts} == {"step-000000"}


def test_a_sample_of_three_sequences_has_one_advantage_and_counts_once_in_the_average(runs):
    config = runs["spread"]
    samples = reference.episodes(jobs.samples(config))
    assert {len(reference.sequences(sample)) for sample in samples} == {3}
    assert {line["tools/mean_sequences"] for line in jobs.metrics(config)} == {3}
    reference.check_run(config, *reference.replay(config, jobs.samples(config)), tolerance=2e-4)


def test_a_replay_reads_each_nodes_part_and_ends_on_the_same_bits(runs):
    original, replay = runs["first done"], runs["replay"]
    assert jobs.samples(replay) == jobs.samples(original)
    assert jobs.summary(replay)["weights_sha256"] == jobs.summary(original)["weights_sha256"]
    schedule = RunFolder(replay.output).schedule.read_text().splitlines()
    assert [json.loads(line)["moves"] for line in schedule] == [[]] * STEPS
    assert any(line["rewards"]["judge"] is not None for line in jobs.samples(original))


def test_no_array_passes_through_the_hub_and_no_shared_memory_stays_in_use(runs):
    of_rank_0 = [seen["has_tokens"] for seen in runs["seen"][::3]]
    assert all(len(messages) > 50 and not any(messages) for messages in of_rank_0)
    assert [seen["left"] for seen in runs["seen"]] == [[0]] * len(runs["seen"])


def test_each_node_writes_its_part_and_one_that_is_missing_is_named(runs, tmp_path):
    folder = RunFolder(shutil.copytree(runs["spread"].output, tmp_path / "run"))
    parts = sorted(folder.root.glob("trajectories/parts/step-*"))
    assert {path.suffixes[0] for path in parts} == {".node0", ".node1"}
    positions = []
    for path in parts:
        with h5py.File(path) as file:
            positions += file["groups"]["step", "position"].tolist()
    assert sorted(positions) == [(step, at) for step in range(STEPS) for at in range(4)]
    parts[0].unlink()
    status, output = jobs.cli("samples", folder.root)
    assert (status, f"{parts[0]} is not a whole trajectory file" in output) == (2, True), output
