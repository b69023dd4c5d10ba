"""Real jobs in which a model drafts a call as it thinks, in three formats and on both engines."""

import re
from functools import cache
from itertools import groupby
from statistics import fmean

import pytest
from transformers import AutoTokenizer

import jobs
import rankshift
import reference
import scripted
import tiny
from scripted import DRAFTED_SUM, REAL_SUM, SCRIPTS

pytestmark = pytest.mark.engines
TOOLS = (f"tools={{functions: {tiny.TOOLS}:add, max_turns: 3}}",)
# Each format meets other features.
EXTRAS = {
    "JSON": ("train.kl_coef=0.1",),
    "XML": ("lora={rank: 4, alpha: 8}",),
    "harmony": ("rollout.order=first_done", "reproducible=replay"),
}
CASES = [(name, engine) for engine in ("torch", "vllm") for name in SCRIPTS]


@pytest.fixture(scope="module")
def runs(make_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    data = folder / "sums.csv"
    data.write_text("prompt,answer,flat\n" + "".join(f"Sum {n}?,7,\n" for n in range(6)))
    rewards = f"[exact_match, {tiny.REWARDS}:last_message, {tiny.REWARDS}:checksum]"
    common = (
        f"data.path={data}",
        f"rewards={rewards}",
        "rollout={prompts_per_step: 3, samples_per_prompt: 6, max_new_tokens: 400}",
        "train.learning_rate=1e-5",
        "checkpoint={every: 1, keep: 9}",
        "steps=2",
        tiny.STEADY_ADAM,
    )
    models = {name: scripted.save_model(each, folder / name) for name, each in SCRIPTS.items()}
    runs = {
        (name, engine): make_config(
            *common, *TOOLS, *EXTRAS[name], f"model.name={models[name]}", f"rollout.engine={engine}"
        )
        for name, engine in CASES
    }
    game = f"tools.environment={tiny.TOOLS.with_name('moves.py')}:Sevens"
    settings = (game, f"eval.path={data}", "reproducible=true", "rewards=[]")
    runs["game"] = make_config(*common, *settings, f"model.name={models['JSON']}")
    runs["resumed game"] = rankshift.load_config(runs["game"], [f"output={folder}/resumed"])
    stopped = rankshift.load_config(runs["resumed game"], ["steps=1"])
    jobs.run_together(2, [stopped, *runs.values()], timeout=500)
    return runs


tokenizer_of = cache(AutoTokenizer.from_pretrained)


def stretches(config, sample):
    """The tokens of the model's turns, and the texts between them."""
    tokenizer = tokenizer_of(config.model.name)
    pairs = zip(sample["completion_ids"], sample["tool_mask"], strict=True)
    parts = [[token for token, _ in part] for _, part in groupby(pairs, lambda pair: pair[1])]
    if not sample["tool_mask"][0]:
        del parts[0]
    turns = [[tokenizer.decode(token) for token in part] for part in parts[::2]]
    return turns, [tokenizer.decode(part) for part in parts[1::2]]


def has_real_call(turn):
    return any(re.search(r"3\D+4", token) for token in turn)


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_the_drafted_call_never_runs_and_the_real_one_does(runs, case):
    config = runs[case]
    script = SCRIPTS[case[0]]
    facts = []
    for sample in jobs.samples(config):
        turns, replies = stretches(config, sample)
        assert all(DRAFTED_SUM not in reply and reply.count(REAL_SUM) == 1 for reply in replies)
        assert all(map(has_real_call, turns[:-1]))
        assert not has_real_call(turns[-1]) or len(turns) == 3
        is_unfinished = script.thinking[-1] not in turns[-1]
        has_answered = turns[-1][-2].endswith("7")
        assert sample["rewards"]["exact_match"] == sample["rewards"]["last_message"] == has_answered
        unread = sum("?" in token for turn in turns for token in turn)
        facts.append(
            {
                "step": sample["step"],
                "tools/mean_turns": len(turns),
                "tools/turn_limit_ratio": has_real_call(turns[-1]),
                "completions/unfinished_thinking_ratio": is_unfinished,
                # An unfinished turn has its stop in place of the closing tag.
                "completions/mean_thinking_length": len(turns) * len(script.thinking),
                "completions/mean_answer_length": 2 * (len(turns) - is_unfinished),
                "unread": unread,
                "read": sum(map(has_real_call, turns)),
            }
        )
    assert all(any(each[name] for each in facts) for name in facts[0])
    for line in jobs.metrics(config):
        of_step = [each for each in facts if each["step"] == line["step"]]
        means = {name: fmean(each[name] for each in of_step) for name in facts[0]}
        unread = means.pop("unread")
        means["tools/unread_call_ratio"] = unread / (unread + means.pop("read"))
        assert {name: line[name] for name in means} == pytest.approx(means)


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_the_gradient_is_that_of_a_plain_pass_over_the_stored_samples(runs, case):
    config = runs[case]
    reference.check_run(config, *reference.replay(config, jobs.samples(config)), tolerance=2e-4)


def test_a_game_gets_each_move_without_the_thinking_and_plays_to_its_end(runs):
    config = runs["game"]
    tokenizer = AutoTokenizer.from_pretrained(config.model.name)
    samples = reference.episodes(jobs.samples(config) + jobs.samples(config, "eval"))
    for sample in samples:
        # Qwen 3's template drops earlier thinking, so each move has a sequence of its own.
        lines = reference.sequences(sample)
        turns = [stretches(config, line)[0][-1] for line in lines]
        assert len(turns) == 5
        assert sample["reward"] == sum(turn[-2] == " 7" for turn in turns)
        context = lines[-1]["prompt_ids"] + lines[-1]["completion_ids"][: -len(turns[-1])]
        assert tokenizer.decode(context).count("Again.<|im_end|><|im_end|>") == 4
        assert "Perhaps" not in tokenizer.decode(context)
        # What the game spells is text: only the template's own ends are tokens.
        assert context.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 9
    assert any(sample["reward"] for sample in samples)
    assert jobs.learned(runs["resumed game"]) == jobs.learned(config)
