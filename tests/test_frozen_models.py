"""A teacher and reward models, against plain passes through transformers."""

import json
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import jobs
import rankshift
import reference
import tiny

pytestmark = pytest.mark.engines
RESIZING = "ranks={policy: scripted, script: [1, 3, 2]}", "checkpoint={every: 1, keep: 9}"


@pytest.fixture(scope="module")
def runs(make_config, tiny_model, tmp_path_factory):
    judges = {
        kind: tiny.save_classifier(kind, tmp_path_factory.mktemp(kind))
        for kind in ("llama", "bert")
    }
    rewards = [{"model": str(path), "name": kind, "weight": 0.5} for kind, path in judges.items()]
    scored = f"rewards={json.dumps([*rewards, f'{tiny.REWARDS}:checksum'])}"
    taught = f"train={{teacher: {tiny_model('wide_untied')}, teacher_coef: 0.3}}"

    def make(*overrides):
        return make_config("steps=3", "rollout.temperature=0.8", *RESIZING, *overrides)

    held_out = f"eval={{path: {make().data.path}, max_prompts: 3}}"
    runs = {
        "teacher alone": make(taught, "rewards=[]"),
        "first done": make(taught, scored, held_out, "rollout.order=first_done"),
        "all": make(taught, scored, "reproducible=true", "train.kl_coef=0.5"),
    }
    jobs.run_together(3, runs.values())
    return runs | {"judges": judges}


@pytest.mark.parametrize("name", ["teacher alone", "first done", "all"])
def test_a_distillation_step_is_that_of_one_process(runs, name):
    config = runs[name]
    reference.check_run(config, *reference.replay(config, jobs.samples(config)), tolerance=1e-4)
    assert all(line["grad_norm"] > 0 for line in jobs.metrics(config))


def test_the_kl_metric_is_the_mean_gap_to_the_teacher(runs):
    config = runs["teacher alone"]
    teacher = reference.load_model(config.train.teacher)
    first = [sample for sample in jobs.samples(config) if sample["step"] == 0]
    gaps = [torch.tensor(s["logprobs"]) - reference.logprobs(teacher, s, 0.8) for s in first]
    expected = torch.cat(gaps).mean().item()
    assert jobs.metrics(config)[0]["teacher_kl"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_reward_models_scores_are_transformers_own(runs, kind):
    config, folder = runs["first done"], runs["judges"][kind]
    model = AutoModelForSequenceClassification.from_pretrained(folder).eval()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    rows = list(map(json.loads, Path(config.data.path).read_text().splitlines()))
    for sample in jobs.samples(config) + jobs.samples(config, "eval"):
        if isinstance(prompt := rows[sample["row"]]["prompt"], str):
            text = prompt + sample["completion"]
        else:
            chat = [*prompt, {"role": "assistant", "content": sample["completion"]}]
            text = tokenizer.apply_chat_template(chat, tokenize=False)
        logits = model(**tokenizer(text, add_special_tokens=False, return_tensors="pt")).logits
        assert sample["rewards"][kind] == pytest.approx(logits[0, 0].item(), abs=1e-5)
        a, b, c = (sample["rewards"][name] for name in ("llama", "bert", "checksum"))
        assert sample["reward"] == pytest.approx(a / 2 + b / 2 + c)


def test_frozen_models_give_the_same_bits_on_one_worker(runs):
    status, output = jobs.cli("reproduce", runs["all"].output, "ranks.workers=1")
    assert (status, "the weights are the same bits" in output) == (0, True), output


def test_a_frozen_model_that_cannot_do_its_part_is_refused(make_config, tiny_model, tmp_path):
    other = tiny.save_model("llama", tmp_path)
    spelled = json.loads((path := other / "tokenizer.json").read_text())
    vocabulary = spelled["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    path.write_text(json.dumps(spelled))
    for override, message in {
        f"train.teacher={other}": "has another vocabulary: 'x' is token",
        f"rewards=[{{model: {tiny_model()}}}]": "is a LlamaForCausalLM, and no sequence classifier",
        f"train.teacher={tmp_path}/none": "train.teacher: ",
    }.items():
        with pytest.raises(rankshift.InputError, match=re.escape(message)):
            rankshift.run(config := make_config(override))
        assert not Path(config.output).exists()
