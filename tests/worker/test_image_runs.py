"""Whole jobs on prompts with images."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import jobs
import rankshift
import tiny
import tiny_vision
from rankshift.models.files import read_tensors
from tiny_vision import Reference

SIZES = "rollout={prompts_per_step: 3, samples_per_prompt: 2, max_new_tokens: 5}"
LOOK = {"role": "user", "content": [{"type": "text", "text": "This?"}, {"type": "image"}]}
SAID = {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]}
CHATS = [[{"role": "user", "content": "Hm?"}, SAID], [LOOK, SAID], [LOOK, SAID, LOOK, SAID, LOOK]]
AGAIN = """
class Again:
    def reset(self, **_):
        return None

    def __call__(self, text):
        return "Again."
"""


def make_runs(make_config, folder, kind):
    model = tiny_vision.save_model(kind, folder / "model")
    (folder / "data").mkdir()
    data, images = tiny_vision.save_rows(folder / "data")

    def make(*settings):
        return make_config(
            f"model.name={model}",
            f"data.path={data}",
            f"rewards=[{tiny.REWARDS}:with_images]",
            "steps=3",
            "reproducible=true",
            "train={weight_decay: 0.1, kl_coef: 0.01}",
            SIZES,
            *settings,
        )

    return make, images


@pytest.fixture(scope="module")
def runs(make_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    make, images = make_runs(make_config, folder, "qwen3_vl")
    whole = make(f"eval.path={folder / 'data/rows.jsonl'}")
    replay = make(f"rollout.replay_from={whole.output}")
    supervised = rankshift.load_config(
        {
            "output": folder / "supervised",
            "steps": 1,
            "model": {"name": whole.model.name},
            "data": {"path": save_chats(folder)},
            "eval": {"path": folder / "chats.jsonl"},
            "rollout": {"prompts_per_step": 3},
            "train": {"loss": "sft"},
        }
    )
    configs = {"whole": whole, "replay": replay, "supervised": supervised}
    jobs.run_together(1, configs.values())
    return configs | {"images": images, "make": make}


def save_chats(folder):
    """The second image comes after a turn that is trained, and the third after the last."""
    rows = []
    for number, chat in enumerate(CHATS):
        names = [f"chat-{number}-{n}.png" for n in range(str(chat).count("'image'"))]
        for n, name in enumerate(names):
            (folder / name).write_bytes(tiny_vision.png(n, 20 + 8 * n))
        rows.append(json.dumps({"messages": chat, "images": names}))
    (folder / "chats.jsonl").write_text("\n".join(rows))
    return folder / "chats.jsonl"


def test_the_supervised_loss_is_that_of_transformers_on_the_answers(runs):
    config = runs["supervised"]
    theirs = Reference(config.model.name)
    images = [tiny_vision.png(n, 20 + 8 * n) for n in range(3)]
    answer = [*theirs.processor.tokenizer.encode("Noise.", add_special_tokens=False), tiny.EOS]
    logprobs = []
    for chat in CHATS:
        for at in range(1, len(chat), 2):
            inputs = theirs.inputs(chat[:at], images[: str(chat[:at]).count("'image'")])
            logprobs += theirs.logprobs(inputs, answer).tolist()
    expected = pytest.approx(-sum(logprobs) / len(logprobs), abs=1e-5)
    assert jobs.metrics(config)[0]["loss"] == expected
    held_out = Path(config.output, "eval.jsonl").read_text().splitlines()
    assert json.loads(held_out[0])["eval_loss"] == expected


def bits(config):
    return jobs.summary(config)["weights_sha256"]


def test_a_replay_gives_the_same_bits(runs):
    assert bits(runs["replay"]) == bits(runs["whole"])


@pytest.mark.long
def test_so_do_two_shards_with_a_resume(runs):
    sharded = runs["make"]("train.shards=2", "ranks.policy=colocated", "steps=2")
    jobs.run_together(2, [sharded, sharded.model_copy(update={"steps": 3})])
    assert bits(sharded) == bits(runs["whole"])


def test_the_stored_samples_are_the_models_answers_to_their_rows_images(runs):
    theirs = Reference(runs["whole"].model.name)
    first = [line for line in jobs.samples(runs["whole"], "eval") if line["step"] == 0]
    assert len(first) == len(runs["images"])
    for line in first:
        images = runs["images"][line["row"]]
        assert [Path(path).read_bytes() for path in line.get("images", [])] == images
        inputs = theirs.ask(f"Row {line['row']}?", images)
        expected = theirs.logprobs(inputs, line["completion_ids"]).tolist()
        assert line["logprobs"] == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("name", ["whole", "replay"])
def test_each_file_is_stored_once(runs, name):
    stored = Path(runs[name].output, "trajectories", "images").glob("*/*")
    expected = [content for images in runs["images"] for content in images]
    assert sorted(path.read_bytes() for path in stored) == sorted(expected)


def changed_tensors(config):
    before = read_tensors(Path(config.model.name))
    after = read_tensors(Path(config.output, "model"))
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


def test_the_export_is_whole_and_its_tower_is_unchanged(runs):
    changed = changed_tensors(runs["whole"])
    assert changed
    assert not [name for name in changed if "visual" in name]
    assert Reference(Path(runs["whole"].output, "model")).ask("?", runs["images"][2])


@pytest.mark.long
@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl", "gemma3"])
def test_lora_and_a_trained_tower_work_in_each_family(make_config, tmp_path, kind):
    make, _ = make_runs(make_config, tmp_path, kind)
    trained = make("model.vision_tower=trained")
    lora = make("lora={rank: 2, export: merged}")
    sharded = make("lora={rank: 2, export: merged}", "train.shards=2", "ranks.policy=colocated")
    both = make("lora={rank: 2, export: merged}", "model.vision_tower=trained")
    loose = make("reproducible=false", "rollout.order=first_done", "model.vision_tower=trained")
    jobs.run_together(2, [trained, lora, sharded, both, loose])
    assert bits(lora) == bits(sharded)
    if kind != "qwen2_5_vl":
        processor = AutoProcessor.from_pretrained(Path(lora.output, "model"))
        assert processor.image_processor
    for config in (trained, lora, both, loose):
        assert any("vis" in name for name in changed_tensors(config)) == (config is not lora)
        _, report = AutoModelForImageTextToText.from_pretrained(
            Path(config.output, "model"), output_loading_info=True
        )
        assert not any(report.values())


@pytest.mark.long
def test_each_turn_of_an_environment_sees_the_image_and_is_trained_on_it(make_config, tmp_path):
    make, _ = make_runs(make_config, tmp_path, "qwen2_5_vl")
    row = {"prompt": [LOOK], "images": ["1-0.png"]}
    (tmp_path / "data/rows.jsonl").write_text(json.dumps(row))
    (tmp_path / "again.py").write_text(AGAIN)
    tools = f"tools={{environment: {tmp_path}/again.py:Again, max_turn_tokens: 3, max_turns: 3}}"
    config = make(tools, "rollout.max_new_tokens=99", "steps=1")
    jobs.run_together(1, [config])
    theirs = Reference(config.model.name)
    inputs = theirs.inputs([LOOK], [(tmp_path / "data/1-0.png").read_bytes()])
    for line in jobs.samples(config):
        assert sum(turn["by"] == "model" for turn in line["turns"]) == 3
        ids = line["prompt_ids"][inputs["input_ids"].shape[1] :] + line["completion_ids"]
        expected = theirs.logprobs(inputs, ids)[-len(line["logprobs"]) :]
        expected = expected * torch.tensor(line["tool_mask"])
        assert line["logprobs"] == pytest.approx(expected.tolist(), abs=2e-5)
    assert jobs.metrics(config)[0]["sampling/sampling_logp_difference/max"] < 1e-4
