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
from groups import answer, rewards_of, unscored
from rankshift.device import Device
from rankshift.models.files import locate
from rankshift.models.module import Model
from rankshift.scoring.reward_model import RewardModel

pytestmark = pytest.mark.engines
RESIZING = "ranks={policy: scripted, script: [1, 3, 2]}", "checkpoint={every: 1, keep: 9}"
# The student stops with the first tokens, and its teacher with the second.
STOPS, TEACHERS_STOPS = [tiny.EOS], list(range(100, 120))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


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
    student = tiny.save_model("llama", tmp_path_factory.mktemp("base"), STOPS, vocab_size=320)
    teacher = tiny.save_model("qwen3", tmp_path_factory.mktemp("instruct"), TEACHERS_STOPS)
    short = tiny.save_classifier("llama", tmp_path_factory.mktemp("short"))
    edit(short / "config.json", max_position_embeddings=40)
    penalty = [{"model": str(short), "name": "short", "weight": -1}, f"{tiny.REWARDS}:constant"]
    runs = {
        "unlike teacher": make(
            f"model.name={student}", f"train.teacher={teacher}", "rollout.max_new_tokens=60"
        ),
        "too long": make(taught, f"rewards={json.dumps(penalty)}"),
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
        prompt = rows[sample["row"]]["prompt"]
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        before = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        # A special token that the model has sampled is text to a reward model.
        as_text = {"add_special_tokens": False, "split_special_tokens": True}
        ids = before + tokenizer.encode(sample["completion"], **as_text)
        logits = model(torch.tensor([ids])).logits
        assert sample["rewards"][kind] == pytest.approx(logits[0, 0].item(), abs=1e-5)
        a, b, c = (sample["rewards"][name] for name in ("llama", "bert", "checksum"))
        assert sample["reward"] == pytest.approx(a / 2 + b / 2 + c)


def test_a_sample_that_is_too_long_for_a_reward_model_gets_its_groups_lowest_reward(runs):
    config = runs["too long"]
    samples = jobs.samples(config)
    mixed = 0
    for start in range(0, len(samples), 3):
        scores = [sample["rewards"]["short"] for sample in samples[start : start + 3]]
        lowest = min((1 - score for score in scores if score is not None), default=None)
        expected = [lowest if score is None else 1 - score for score in scores]
        assert [sample["reward"] for sample in samples[start : start + 3]] == expected
        mixed += None in scores and lowest is not None
    assert mixed
    lost = sum(sample["rewards"]["short"] is None for sample in samples)
    assert sum("and the model reads 40" in sample.get("lost", "") for sample in samples) == lost
    assert sum(line["lost_samples"] for line in jobs.metrics(config)) == lost
    reference.check_run(config, *reference.replay(config, samples), tolerance=1e-4)


def test_a_teacher_may_stop_with_other_tokens_and_have_fewer_rows_of_padding(runs):
    config = runs["unlike teacher"]
    teacher = reference.load_model(config.train.teacher)
    seen = set()
    for sample in jobs.samples(config):
        real = [token for token in sample["completion_ids"] if token < 260]
        every = iter(reference.distributions(teacher, sample | {"completion_ids": real}, 0.8))
        columns = sample["completion_ids"], sample["logprobs"], sample["teacher_logprobs"]
        for token, sampled, taught in zip(*columns, strict=True):
            if token >= 260:
                seen.add("padding")
                assert taught == -20
                continue
            logprobs = next(every)
            stopping = logprobs[STOPS + TEACHERS_STOPS].exp().sum().log().item()
            if token in STOPS:
                seen.add("a stop")
                assert taught == pytest.approx(stopping, abs=1e-4)
            elif token in TEACHERS_STOPS:
                seen.add("a stop that stops nothing")
                assert taught == pytest.approx(min(sampled, stopping), abs=1e-4)
            else:
                assert taught == pytest.approx(logprobs[token].item(), abs=1e-4)
    assert len(seen) == 3


def scores_by(config, exchanges):
    """The config's only reward model's, in this process."""
    ((name, reward),) = config.named_rewards.items()
    files = locate(reward.model, True)
    model = Model(files, torch.float32, Device(), classifies=True)
    model.pretrained.finish()
    samples = [answer(text, prompt=prompt) for prompt, text in exchanges]
    for sample in samples:
        sample.lost = "its environment failed" if sample.text == "lost" else None
    group = unscored(samples)
    with torch.no_grad():
        RewardModel(name, model, files, config)(group)
    return rewards_of(group)


def logit_of(folder, *texts, **settings):
    model = AutoModelForSequenceClassification.from_pretrained(folder).eval()
    inputs = AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt", **settings)
    return pytest.approx(model(**inputs).logits[0, 0].item(), abs=1e-4)


def test_a_reward_model_reads_the_whole_chat_under_its_own_template(make_config, tmp_path):
    folder = tiny.save_classifier("llama", tmp_path)
    own = "{% for m in messages %}{{ m.role }}: {{ m.content }}.{% endfor %}"
    (folder / "chat_template.jinja").write_text(own)
    settings = "data={chat: true, system_prompt: Be brief, continue_final_message: true}"
    config = make_config(f"rewards=[{{model: {folder}}}]", settings)
    begun = [
        {"role": "user", "content": [{"type": "text", "text": "2 + 2?"}]},
        {"role": "assistant", "content": "It is "},
    ]
    exchanges = [("2 + 2?", "4"), ("?", "lost"), (begun, "4")]
    assert scores_by(config, exchanges) == [
        logit_of(folder, "system: Be brief.user: 2 + 2?.assistant: 4.", add_special_tokens=False),
        None,
        logit_of(folder, "user: 2 + 2?.assistant: It is 4.", add_special_tokens=False),
    ]
    # One that never stopped thinking scores no more than any, and `</s>` in a sample is text.
    as_text = {"add_special_tokens": False, "split_special_tokens": True}
    answers = ["4", "4</s>"]
    logits = [
        logit_of(folder, f"system: Be brief.user: ?.assistant: {a}.", **as_text) for a in answers
    ]
    *answered, unanswered = scores_by(config, [("?", text) for text in [*answers, "<think>4"]])
    assert (answered, unanswered) == (logits, min(answered))
    (folder / "chat_template.jinja").write_text("{{ raise_exception('no system role') }}")
    with pytest.raises(rankshift.InputError, match="its chat template says: no system role"):
        rankshift.run(config)


def test_a_decoder_without_a_template_reads_one_text_from_its_bos_to_its_eos(make_config, tmp_path):
    folder = tiny.save_classifier("llama", tmp_path)
    (folder / "chat_template.jinja").unlink()
    edit(folder / "config.json", pad_token_id=0)
    config = make_config(f"rewards=[{{model: {folder}}}]")
    exchanges = [("TL;DR:", " it rains"), ([{"role": "user", "content": "Why?"}], "So.")]
    texts = "<s>TL;DR: it rains</s>", "<s>Why?\n\nSo.</s>"
    expected = [logit_of(folder, text, add_special_tokens=False) for text in texts]
    assert scores_by(config, exchanges) == expected


@pytest.mark.long
def test_published_encoders_read_a_pair_or_a_text_as_their_cards_show(make_config):
    ranker = "cross-encoder/ms-marco-MiniLM-L6-v2"
    question = "How many people live in Berlin?"
    answers = "Berlin has 3,520,031 registered inhabitants.", "Berlin is well known for museums."
    config = make_config(f"rewards=[{{model: {ranker}}}]", "data.chat=true")
    found = scores_by(config, [(question, answer) for answer in answers])
    assert found == [logit_of(ranker, question, answer) for answer in answers]
    assert found[0] > 0 > found[1]
    sentiment = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    found = scores_by(make_config(f"rewards=[{{model: {sentiment}}}]"), [("It was", " awful.")])
    assert found == [logit_of(sentiment, "It was awful.")]


def test_frozen_models_give_the_same_bits_on_one_worker(runs):
    status, output = jobs.cli("reproduce", runs["all"].output, "ranks.workers=1")
    assert (status, "the weights are the same bits" in output) == (0, True), output


def test_a_frozen_model_that_cannot_do_its_part_is_refused(make_config, tiny_model, tmp_path):
    other = tiny.save_model("llama", tmp_path)
    spelled = json.loads((path := other / "tokenizer.json").read_text())
    vocabulary = spelled["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    path.write_text(json.dumps(spelled))
    small = tiny.save_model("llama", tmp_path / "small", vocab_size=259)
    for override, message in {
        f"train.teacher={other}": "has another vocabulary: 'x' is token",
        f"rewards=[{{model: {tiny_model()}}}]": "is a LlamaForCausalLM, and no sequence classifier",
        f"train.teacher={small}": "has 259 embeddings, and the model has 260 tokens",
        f"train.teacher={tmp_path}/none": "train.teacher: ",
    }.items():
        with pytest.raises(rankshift.InputError, match=re.escape(message)):
            rankshift.run(config := make_config(override))
        assert not Path(config.output).exists()
