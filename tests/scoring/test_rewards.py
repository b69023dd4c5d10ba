"""Reward functions, in real helper processes."""

import json
import re
from contextlib import closing

import pytest

import groups
import tiny
from groups import answer as one_turn
from groups import rewards_of, sample_of, scored, unscored
from rankshift import JobError
from rankshift.algorithm.advantages import Advantage
from rankshift.preflight.inputs import check_inputs
from rankshift.samples.sample import Transcript
from rankshift.samples.task import TOOL_USE
from rankshift.samples.turn import Turn
from rankshift.scoring.arguments import reward_arguments
from rankshift.scoring.builtin import gsm8k, overlong
from rankshift.scoring.rewards import RewardFunctions, reward_service
from rankshift.storage import code
from rankshift.storage.code import Source
from rankshift.usercode.helper import Helper


@pytest.fixture
def score(make_config, monkeypatch):
    """Gives the rewards of a group whose functions get these keywords, with a value each."""

    def score(functions, *overrides, **arguments):
        names = ", ".join(f"{tiny.REWARDS}:{function}" for function in functions.split())
        texts = arguments.get("completions") or [""] * len(next(iter(arguments.values())))
        group = unscored(list(map(one_turn, texts)))

        def with_own_values(task, samples):
            given = reward_arguments(task, samples)
            return given if "completions" in arguments else given | arguments

        with monkeypatch.context() as patch:
            patch.setattr("rankshift.scoring.rewards.reward_arguments", with_own_values)
            return rewards_of(scored(make_config(f"rewards=[{names}]", *overrides), group))

    return score


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("So she has 72.", "48 + 24 = 72\n#### 72", 1),
        ("It costs $1,000.00 in all", "#### 1000", 1),
        ("1000", "#### 1,000", 1),
        ("#### 18\nThat took 3 steps.", "#### 18", 1),
        ("\\boxed{\\$1{,}250} after 2 days", "#### 1250", 1),
        ("It falls to -$5", "#### -5", 1),
        ("10-5", "#### -5", 0),
        ("It is 5", "#### -5", 0),
        ("3/4", 0.75, 1),
        ("about .5", "0.50", 1),
        ("1,2,3", 3, 1),
        ("172", "#### 72", 0),
        ("72 or 73", "#### 72", 0),
        ("1/0", "#### 1", 0),
        ("9" * 5000, "#### 9", 0),
        ("#### Step 2\nSo the answer is 42.", 42, 1),
        ("#### Step 2\nSo the answer is 42.", 2, 0),
        ("It is 2^10", 10, 0),
        ("#### 6 * 7 = 42", 6, 0),
        ("0.00001", 0.00001, 1),
        ("5", 0.00001, 0),
        ("4092", "4 092", 1),
        ("92", "4\u202f092", 0),
        ("5", "1,5", None),
        ("7", "3 + 4\n#### 7", 1),
        ("7", "#### 7\n12", 1),
        ("no number", "#### 0", 0),
        ("7", None, None),
        (r"\boxed{10,\!000}", "10000", 1),
        (r"\boxed{10,\!000}", "10", 0),
        (r"\boxed{\$1\,234\,567.00}", "1234567", 1),
        (r"\boxed{\mathbf{10,\!000}}", "10000", 1),
        (r"So she pays $10,\!000$.", "10000", 1),
        (r"So she pays $10,\!000$.", "0", 0),
        ("10000", r"10,\!000", 1),
        (r"\boxed{1\frac{1}{2}}", "1.5", 1),
        (r"\boxed{\frac12}", "0.5", 1),
        (r"\boxed{0.1}", "0.1", 1),
        (r"\boxed{50\%}", "50", 1),
        (r"\boxed{18 \text{ dollars}}", "18", 1),
        (r"\boxed{72, 73}", "72", 0),
        (r"\boxed{9^{9^{9^9}}}", "9", 0),
        (r"\boxed{\infty}", "9", 0),
        ("\\boxed{1}\n#### 2", "2", 1),
    ],
)
def test_gsm8k_compares_numbers_by_value(completion, answer, reward):
    assert gsm8k(completion_answer=[completion], answer=[answer]) == [reward]


def test_references_that_gsm8k_cannot_read_are_named_before_step_0(make_config, tmp_path, warnings):
    (tmp_path / "a.csv").write_text('prompt,answer\na,4 092\nb,"1,5"\nc,many\n')
    check_inputs(make_config("rewards=gsm8k", f"data.path={tmp_path}/a.csv"))
    assert re.findall(r"line (\d): gsm8k cannot score it", *warnings) == ["3", "4"]


def test_the_reference_checked_is_the_one_the_reward_is_given(make_config, tmp_path, warnings):
    (tmp_path / "a.csv").write_text("prompt,answer,gold\na,many,4\nb,5,few\n")
    reward = "rewards=[{function: gsm8k, columns: {answer: gold}}]"
    check_inputs(make_config(reward, f"data.path={tmp_path}/a.csv"))
    assert re.findall(r"line (\d): gsm8k cannot score it", *warnings) == ["3"]


def test_a_reward_gets_trls_keywords_and_no_gpu_or_launcher(make_config, tmp_path, monkeypatch):
    monkeypatch.setenv("PMI_FD", "9")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    chat = [{"role": "user", "content": "hi"}]
    row = {"question": chat, "level": 3, "record": str(tmp_path / "seen.json")}
    group = unscored([one_turn("yo", [4, 5], prompt=chat)], row, chat, prompt_column="question")
    scored(make_config(f"rewards={tiny.REWARDS}:records"), group)
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen["arguments"] == {
        "prompts": [chat],
        "completions": [[{"role": "assistant", "content": "yo"}]],
        "completion_ids": [[4, 5]],
        "level": [3],
    }
    assert "PMI_FD" not in seen["environment"]
    assert seen["environment"]["CUDA_VISIBLE_DEVICES"] == ""
    assert not {"torch", "mpi4py", "pydantic"} & set(seen["modules"])


def test_rewards_are_summed_and_none_is_skipped(score):
    values = [2, None, float("nan"), True]
    assert score("given", score=values) == [2, None, None, 1]
    assert score("given constant", score=values) == [3, 1, 1, 2]


def test_an_unscored_sample_has_no_advantage_and_leaves_the_baseline_alone():
    advantages = Advantage("normalized", {}).of
    std = (1 / 3) ** 0.5 + 1e-4
    assert advantages([1, None, 0, 1]) == pytest.approx([1 / 3 / std, 0, -2 / 3 / std, 1 / 3 / std])
    assert advantages([None, None]) == advantages([None, 5]) == advantages([0.1, 0.1]) == [0, 0]


@pytest.mark.parametrize(
    ("function", "values", "message"),
    [
        ("given", [1, float("inf")], "given returned inf"),
        ("given", [1, "1"], "given returned '1'"),
        ("first_only", [1, 2], "first_only must return a list of 2 scores"),
        ("raises", [1], "(?s)raises failed.*sample_rewards.py.*ZeroDivisionError"),
        ("raises_later", [1], "(?s)raises_later failed.*sample_rewards.py.*KeyError"),
        ("dies", [1], "dies ended with status -9"),
    ],
)
def test_a_broken_reward_is_named(score, function, values, message):
    with pytest.raises(JobError, match=message):
        score(function, score=values)


def test_only_the_samples_that_time_out_are_lost_and_the_next_group_is_whole(make_config):
    config = make_config(f"rewards={tiny.REWARDS}:hangs", "scoring.timeout_seconds=0.5")
    texts = ["a", "hang", "b", "hang in C", "c", "d", "hang in a child", "e"]
    signs_of_life = []
    group = unscored(list(map(one_turn, texts)))
    with closing(RewardFunctions(config, {}, lambda: signs_of_life.append(1))) as functions:
        functions(group)
        # Each time-out resets the stall watchdog, so that the retries can never outlast it.
        assert len(signs_of_life) == 1 + 3
        assert rewards_of(group) == [1, None, 1, None, 1, 1, None, 1]
        assert [n for n, sample in enumerate(group.samples) if sample.lost] == [1, 3, 6]
        assert sum(sample.counts["timeouts"] for sample in group.samples) == 3
        group = unscored([one_turn("a") for _ in range(8)])
        functions(group)
        assert rewards_of(group) == [1] * 8


def test_a_lost_sample_gets_the_lowest_reward_whatever_is_added_later_and_none_stays_none():
    # Of six samples, the first loses its environment, and the third its rewards to a time-out.
    # The last is too long for a model of negative weight, and so would escape its penalty.
    causes = ["environment", None, "time", None, None, "length"]
    group = unscored([sample_of([0], lost=cause) for cause in causes])
    scores = zip([None, 1, None, 0, None, 1], [None, 1, -5, 3, None, None], strict=True)
    for sample, (right, toxicity) in zip(group.samples, scores, strict=True):
        sample.add_score("right", right)
        sample.add_score("toxicity", toxicity, weight=-2)
    group.settle_rewards()
    assert rewards_of(group) == [-6, -1, -6, -6, None, -6]


def test_a_lost_sample_has_no_reward_where_no_other_has_one():
    group = unscored([sample_of([0]), sample_of([0], reward=1.0, lost="length")])
    group.settle_rewards()
    assert rewards_of(group) == [None, None]


@pytest.mark.parametrize("name", ["normalized", "centered", "leave_one_out", "batch_normalized"])
def test_a_reward_that_never_returns_pays_no_more_than_a_wrong_answer(score, name):
    texts = ["right", "wrong", "while True"]
    scores = score("runs_code", "scoring.timeout_seconds=0.3", completions=texts)
    right, wrong, endless = Advantage(name, {}).of(scores, step_std=1.0)
    assert endless == wrong < 0 < right


def after_a_tool(make_config, rewards, row, said, heard):
    """The scores of a sample that speaks, hears its tool, and ends with "Done."."""
    chat = [
        {"role": "assistant", "content": said},
        {"role": "tool", "name": "look_up", "content": heard},
        {"role": "assistant", "content": "Done."},
    ]
    sample = sample_of([7] * 304, trained=[1] * 2 + [0] * 300 + [1] * 2)
    sample.text = f"{said}\n{heard}\nDone."
    turns = [Turn(text, answer=text) for text in (said, "Done.")]
    sample.transcript = Transcript("?", sample.sequences[0], turns, chat)
    group = unscored([sample], row, episode=TOOL_USE)
    return list(
        scored(make_config(f"rewards={json.dumps(rewards)}"), group).samples[0].scores.values()
    )


def test_built_in_rewards_read_only_what_the_model_has_said(make_config):
    sources = {"openai/gsm8k": 0, "lighteval/MATH": 0, "math_dapo": -1, "numina_cn_k12": 0}
    row = {"answer": "12"} | {f"source {n}": name for n, name in enumerate(sources)}
    verls = [
        {"function": "by_data_source", "columns": {"data_source": f"source {n}"}} for n in range(4)
    ]
    others = [
        "gsm8k",
        "math",
        {"function": "exact_match", "args": {"pattern": r"\d+"}},
        {"function": "format", "args": {"pattern": "12"}},
    ]
    answer = "#### 12\n\\boxed{12}\nAnswer: 12"
    heard = after_a_tool(make_config, verls + others, row, "I will look.", answer)
    assert heard == [*sources.values(), 0, 0, 0, 0]
    assert after_a_tool(make_config, verls, row, answer, answer.replace("12", "13")) == [1] * 4


def test_only_sampled_tokens_count_as_length_and_a_reward_can_ask_for_the_mask(make_config):
    rewards = [
        {"function": "length", "args": {"limit": 100}},
        {"function": "overlong", "args": {"limit": 100, "buffer": 20}},
        f"{tiny.REWARDS}:tokens_heard",
    ]
    assert after_a_tool(make_config, rewards, {}, "", "") == [-0.04, 0, 300]


def test_a_reward_may_use_sigalrm(score):
    assert score("uses_an_alarm", completions=["a"]) == [0.75]


def group_scored_by(make_config, rewards, row, texts):
    group = unscored([one_turn(text, [0] * len(text)) for text in texts], row)
    return scored(make_config(f"rewards={json.dumps(rewards)}"), group)


def test_built_in_rewards_with_arguments_weights_and_a_metric_each(make_config):
    rewards = [
        "exact_match",
        {"function": "exact_match", "args": {"pattern": "<a>(.*?)</a>", "ignore_case": True}},
        {"function": "format", "name": "tags", "weight": 0.5, "args": {"pattern": "^<a>.*</a>$"}},
        {"function": "length", "args": {"free": 6}},
        {"function": "gsm8k", "weight": 0, "columns": {"answer": "facts.year"}},
    ]
    row = {"Answer": "Paris", "facts": {"year": 52}}
    scores = group_scored_by(make_config, rewards, row, [" Paris", "<a>paris</a>", "since 52"])
    assert groups.scores_of(scores) == {
        "exact_match": [1, 0, 0],
        "exact_match_2": [0, 1, 0],
        "tags": [0, 1, 0],
        "length": [0, -1, -0.5],
        "gsm8k": [0, 0, 1],
    }
    assert rewards_of(scores) == [1, 0.5, -0.5]


def test_math_finds_equivalent_answers_in_trls_layout(make_config):
    grouped = [r"\boxed{10\,000}", r"\boxed{10,\!000}", "0"]
    assert rewards_of(group_scored_by(make_config, ["math"], {"answer": r"10\,000"}, grouped)) == [
        1,
        1,
        0,
    ]
    texts = ["So $\\boxed{0.5}$", "$\\frac{2}{4}$", "The answer is 2", "no idea"]
    assert rewards_of(
        group_scored_by(make_config, ["math"], {"solution": "\\frac{1}{2}"}, texts)
    ) == [
        1,
        1,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("source", "texts", "scores"),
    [
        ("openai/gsm8k", ["#### 1,200", "It is 1200", "#### 12"], [1, 0, 0]),
        ("lighteval/MATH", ["\\boxed{1} no, \\boxed{1200.0}", "1200"], [1, 0]),
        ("math_dapo", ["Answer: $1200$", "Answer: 7", "1200"], [1, -1, -1]),
    ],
)
def test_verls_data_needs_no_reward_function(make_config, source, texts, scores):
    row = {"data_source": source, "reward_model": {"ground_truth": "1200"}}
    assert rewards_of(group_scored_by(make_config, [], row, texts)) == scores


def test_the_penalty_for_over_long_answers_is_trls():
    from trl.rewards import get_soft_overlong_punishment

    ids = [[0] * n for n in (1, 80, 81, 95, 100)]
    assert overlong(ids, limit=100, buffer=20) == get_soft_overlong_punishment(100, 20)(ids)


def test_a_reward_with_relative_imports_that_reads_messages_runs_or_names_the_setting(
    make_config, tmp_path
):
    (tmp_path / "utils.py").write_text("def size(message): return len(message['content'])")
    (tmp_path / "mine.py").write_text(
        "from .utils import size\ndef f(completions): return [size(c[0]) for c in completions]"
    )
    entry = {"function": f"{tmp_path}/mine.py:f", "messages": True}
    assert rewards_of(
        group_scored_by(make_config, [entry, "exact_match"], {"answer": "abc"}, ["abc"])
    ) == [4]
    with pytest.raises(JobError, match="messages: true"):
        group_scored_by(make_config, [entry["function"]], {}, ["abc"])


def test_a_function_keeps_its_form_and_its_defaults(make_config, tmp_path):
    (tmp_path / "as_trl.py").write_text(
        'def compute_score(**kw): return [1 for _ in kw["completions"]]'
    )
    (tmp_path / "as_verl.py").write_text(
        "def compute_score(solution_str, extra_info, score=10): return score + extra_info.pop('n')"
    )
    rewards = [f"{tmp_path}/as_{name}.py:compute_score" for name in ("trl", "verl")]
    row = {"score": 0.25, "extra_info": {"n": 100}}
    assert rewards_of(group_scored_by(make_config, rewards, row, ["a", "b"])) == [111, 111]


def test_columns_are_found_in_other_letter_case_and_in_verls_layout(make_config):
    batch = {"function": f"{tiny.REWARDS}:verl_batch", "args": {"bonus": 100}}
    rewards = [f"{tiny.REWARDS}:in_other_case", batch, "gsm8k"]
    row = {"LEVEL": 3, "reward_model": {"ground_truth": 42}}
    assert rewards_of(group_scored_by(make_config, rewards, row, ["42"])) == [
        3 + (2 + 42 + 100) + 1
    ]


def test_a_time_out_stops_a_reproducible_run(score):
    with pytest.raises(JobError, match=r"raise scoring\.timeout_seconds"):
        score("hangs", "scoring.timeout_seconds=0.2", "reproducible=true", completions=["hang"])


@pytest.mark.parametrize("name", ["{folder}/mine.py:score", "mine:score"])
def test_frozen_code_outlives_edits_and_still_finds_its_data(
    make_config, tmp_path, monkeypatch, name
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/__init__.py").write_text("")
    (tmp_path / "parts/bonus.py").write_text("BONUS = 2")
    (tmp_path / "base.txt").write_text("5")
    (tmp_path / "mine.py").write_text(
        "import pathlib, parts.bonus\n"
        "BASE = int(pathlib.Path(__file__).with_name('base.txt').read_text())\n"
        "def score(completions): return [BASE + parts.bonus.BONUS]"
    )
    names = reward_service(make_config(f"rewards={name.format(folder=tmp_path)}"))
    with closing(Helper(names, {})) as helper:
        code.write(tmp_path / "kept", helper.code)
    kept = {path: Source(*source) for path, source in code.read(tmp_path / "kept").items()}
    assert {source.module for source in kept.values()} == {"mine", "parts", "parts.bonus"}
    (tmp_path / "mine.py").unlink()
    (tmp_path / "parts/bonus.py").write_text("BONUS = 1000")
    with closing(Helper(names, kept)) as helper:
        assert helper.ask("score", {"completions": [""]}, {}) == ([[7]], {})
