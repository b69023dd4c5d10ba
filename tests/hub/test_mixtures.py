"""Jobs that train on several sets, each with its own rewards and its own kind of episode."""

import json
import os
from collections import Counter
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest

import jobs
import tiny
import tiny_vision
from rankshift.storage.run_folder import RunFolder

CHECKSUM = f"{tiny.REWARDS}:checksum"


def save_rows(path, column, count, **others):
    rows = [{column: f"{path.stem} {number}", **others} for number in range(count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def mixture(make_config, tmp_path_factory):
    """Gives the config of a mixture: plain text, chats with a tool, and a set that comes later."""
    folder = tmp_path_factory.mktemp("sets")
    judge = str(tiny.save_classifier("llama", folder / "judge"))
    sums = {
        "path": save_rows(folder / "sums.jsonl", "question", 3, flat=False),
        "prompt_column": "question",
        "system_prompt": "Use the tool.",
        "tools": {"functions": f"{tiny.TOOLS}:add", "processes": 1},
        "rewards": {"function": CHECKSUM, "name": "summed", "weight": 2},
    }
    sets = {
        "text": {"path": save_rows(folder / "text.jsonl", "prompt", 7, flat=False), "weight": 2},
        "sums": sums,
        "later": {
            "path": save_rows(folder / "later.jsonl", "prompt", 4),
            "weight": {1: 0, 2: 3},
            "rewards": {"model": judge},
        },
    }
    held_out = {"sums": sums | {"max_prompts": 2}, "text": {"path": sets["text"]["path"]}}

    def make(*overrides):
        return make_config(
            f"data.sets={json.dumps(sets)}",
            f"eval={json.dumps({'sets': held_out, 'max_prompts': 1})}",
            "tools.max_turns=2",
            "rollout={prompts_per_step: 6, max_new_tokens: 80}",
            "reproducible=true",
            "ranks.threads=1",
            *overrides,
            model="tools",
        )

    return make


@pytest.fixture(scope="module")
def uneven(make_config, tmp_path_factory):
    """A mixture that trains on what is first done, of which one set is slow and one always flat."""
    folder = tmp_path_factory.mktemp("sets")
    easy = save_rows(folder / "easy.jsonl", "prompt", 99, flat=False, max_new_tokens=2)
    slow = save_rows(folder / "slow.jsonl", "prompt", 99, flat=False, max_new_tokens=60)
    hard = save_rows(folder / "hard.jsonl", "prompt", 99, flat=True, max_new_tokens=2)
    sets = {"easy": {"path": easy, "weight": 2}, "slow": {"path": slow}, "hard": {"path": hard}}
    return make_config(
        f"data.sets={json.dumps(sets)}",
        "steps=6",
        "rollout={prompts_per_step: 4, order: first_done, lag: 2, ignore_eos: true}",
        "rollout={drop_flat_groups: true, max_redraws: 2}",
    )


@pytest.fixture(scope="module")
def runs(mixture, uneven):
    alone = mixture("checkpoint={every: 2, keep: 2}")
    jobs.run_together(1, [alone, uneven])
    return SimpleNamespace(alone=alone, uneven=uneven)


@pytest.fixture(scope="module")
def again(mixture, runs):
    """The same mixture on three workers: resumed, replayed, and branched with other weights."""
    stopped = mixture("steps=2")
    resumed = mixture(f"output={stopped.output}")
    replay = mixture("eval=null", f"rollout.replay_from={runs.alone.output}")
    branch = mixture(
        f"checkpoint.start_from={jobs.checkpoint(runs.alone, 2)}",
        "eval=null",
        "data.sets.sums.weight=4",
        "data.sets.later.weight=0",
    )
    jobs.run_together(3, [stopped, resumed, replay, branch], timeout=900)
    return SimpleNamespace(resumed=resumed, replay=replay, branch=branch)


def rows_of(config, name, steps=range(4)):
    found = [each for each in jobs.samples(config) if each["sample"] == each["sequence"] == 0]
    return [each["row"] for each in found if each["set"] == name and each["step"] in steps]


@pytest.mark.long
def test_a_mixture_has_the_same_bits_on_three_workers_after_a_resume(runs, again):
    assert jobs.learned(again.resumed) == jobs.learned(runs.alone)


def test_each_set_has_its_own_prompts_tools_and_rewards(runs):
    samples = jobs.samples(runs.alone) + jobs.samples(runs.alone, "eval")
    for each in samples:
        name = each["set"]
        assert f"{name} {each['row']}" in each["prompt"]
        assert ("[can]add[system]Use the tool." in each["prompt"]) == (name == "sums")
        ((reward, score),) = each["rewards"].items()
        assert reward == {"text": "checksum", "sums": "summed", "later": "judge"}[name]
        assert each["reward"] == score * (2 if name == "sums" else 1)
    assert {each["set"] for each in samples if 0 in each.get("tool_mask", ())} == {"sums"}


def test_the_metrics_of_a_set_are_those_of_its_samples(runs):
    lines = jobs.metrics(runs.alone)
    assert [line["sets/later/share"] for line in lines] == [0, 0, 0.5, 0.5]
    assert [line["sets/text/weight"] for line in lines] == [2 / 3, 2 / 3, 1 / 3, 1 / 3]
    assert [line["sets/sums/epoch"] for line in lines] == [2 / 3, 4 / 3, 5 / 3, 2]
    for step, line in enumerate(lines):
        samples = [each for each in jobs.samples(runs.alone) if each["step"] == step]
        for name in {each["set"] for each in samples}:
            rewards = [each["reward"] for each in samples if each["set"] == name]
            assert line[f"sets/{name}/reward"] == pytest.approx(fmean(rewards))
        assert "sets/sums/tools/call_frequency" in line
        assert "sets/text/tools/call_frequency" not in line
    evaluation = json.loads(Path(runs.alone.output, "eval.jsonl").read_text().splitlines()[0])
    assert {"eval_sums_rewards/summed/mean", "eval_text_rewards/checksum/mean"} <= evaluation.keys()


@pytest.mark.long
def test_a_replay_keeps_each_group_in_its_set(runs, again):
    assert jobs.samples(again.replay) == jobs.samples(runs.alone)
    assert jobs.learned(again.replay)[0] == jobs.learned(runs.alone)[0]
    assert [line["sets/later/share"] for line in jobs.metrics(again.replay)] == [0, 0, 0.5, 0.5]


@pytest.mark.long
def test_a_branch_with_other_weights_goes_on_in_each_set_where_its_parent_was(runs, again):
    assert rows_of(again.branch, "text") == rows_of(runs.alone, "text", (2, 3))
    assert rows_of(again.branch, "sums")[:2] == rows_of(runs.alone, "sums", (2, 3))
    assert len(rows_of(again.branch, "sums")) == 8


def test_a_slow_or_hard_set_keeps_its_share_and_the_metrics_tell_when_it_is_trained(runs):
    trained = [each for each in jobs.samples(runs.uneven) if each["sample"] == 0]
    assert Counter(each["set"] for each in trained) == {"easy": 12, "slow": 6, "hard": 6}
    dropped = [each for each in jobs.samples(runs.uneven, "dropped") if each["sample"] == 0]
    assert Counter(each["set"] for each in dropped) == {"hard": 12}
    lines = jobs.metrics(runs.uneven)
    assert sum(line["sets/hard/groups_dropped"] for line in lines) == 12
    for line in lines:
        names = [each["set"] for each in trained if each["step"] == line["step"]]
        for name, weight in (("easy", 0.5), ("slow", 0.25), ("hard", 0.25)):
            assert line[f"sets/{name}/share"] == names.count(name) / 4
            assert line[f"sets/{name}/weight"] == weight


@pytest.mark.long
def test_a_mixture_has_code_an_interpreter_an_agent_and_an_environment(
    make_config, tmp_path, monkeypatch
):
    # Each is one token, so that a model with random weights often writes it.
    call = {"name": "python", "arguments": {"code": "print(6 * 7)"}}
    calls = [f"<tool_call>{' ' * n}{json.dumps(call)}</tool_call>" for n in range(20)]
    solutions = [f"\n```python\ndef one():\n    return 1  # {n}\n```\n" for n in range(20)]
    monkeypatch.setattr(tiny, "CALLS", calls + solutions)
    model = tiny.save_model("tools", tmp_path / "model")
    tests = save_rows(tmp_path / "code.jsonl", "prompt", 2, tests="assert one() == 1")
    own = jobs.TESTS / "own_work"
    code = {"path": tests, "rewards": "unit_tests"}
    agent = {
        "path": save_rows(tmp_path / "agent.jsonl", "prompt", 2, kind="committee", flat=False),
        "agent": {"function": f"{own}/own_agents.py:of_every_kind"},
    }
    sets = {
        "code": code,
        "python": {
            "path": save_rows(tmp_path / "python.jsonl", "prompt", 2, flat=False),
            "tools": {"functions": "python", "max_turns": 2},
        },
        "agent": agent,
        "game": {"tools": {"environment": f"{own}/environments.py:Parrot"}, "rewards": []},
    }
    settings = (
        f"model.name={model}",
        f"data.sets={json.dumps(sets)}",
        f"eval.sets={json.dumps({'code': code, 'agent': agent})}",
        "rollout={prompts_per_step: 4, samples_per_prompt: 4, max_new_tokens: 80}",
        "steps=2",
        "reproducible=true",
        "ranks.threads=1",
    )
    alone = make_config(*settings)
    shared = make_config(*settings)
    jobs.run_together(1, [alone], timeout=900)
    jobs.run_together(2, [shared], timeout=900)
    assert jobs.learned(shared) == jobs.learned(alone)
    samples = jobs.samples(alone) + jobs.samples(alone, "eval")
    assert not [each["lost"] for each in samples if "lost" in each]
    assert {(each["set"], *each["rewards"]) for each in samples} == {
        ("code", "unit_tests"),
        ("python", "checksum"),
        ("agent", "checksum", "of_every_kind"),
        ("game", "Parrot"),
    }
    assert {each["reward"] for each in samples if each["set"] == "code"} == {0, 1}
    heard = [turn["text"] for each in samples for turn in each.get("turns", [])]
    assert any("[tool]42" in text for text in heard)
    line = jobs.metrics(alone)[0]
    assert line["sets/agent/agent/mean_calls"] == 5
    assert "sets/code/agent/mean_calls" not in line


@pytest.mark.long
def test_the_pipeline_goes_from_supervised_sets_to_a_mixture_with_images_and_evaluates(tmp_path):
    model = tiny_vision.save_model("idefics3", tmp_path / "model")
    path = f"{Path(jobs.RANKSHIFT).parent}:{os.environ['PATH']}"
    command = ["examples/recipes/pipeline/run.sh", tmp_path, model]
    status, output = jobs.finish(jobs.start(*command, env={"PATH": path}, cwd=jobs.ROOT), 1200)
    assert status == 0, output
    supervised = RunFolder(tmp_path / "supervised").read_config()
    mixture = RunFolder(tmp_path / "mixture").read_config()
    assert [line["sets/sums/share"] for line in jobs.metrics(supervised)] == [0.75] * 4
    weights = [line["sets/sums/weight"] for line in jobs.metrics(mixture)[4:]]
    assert weights == pytest.approx([1 / 2, 5 / 8, 7 / 10, 3 / 4])
    for config in (supervised, mixture):
        found = {(each["set"], len(each.get("images", ()))) for each in jobs.samples(config)}
        assert found == {("colours", 1), ("sums", 0)}
    # RL goes on with the rows that supervised training has not come to.
    rows = rows_of(supervised, "sums") + rows_of(mixture, "sums", range(4, 8))
    assert len(set(rows)) == len(rows) == 22
    (evaluation,) = RunFolder(tmp_path / "evaluation").read_evaluations()
    last = RunFolder(mixture.output).read_evaluations()[-1]
    assert "eval_colours_rewards/names_the_colour/mean" in evaluation
    for name in ("eval_colours_entropy", "eval_sums_entropy"):
        assert evaluation[name] == pytest.approx(last[name], abs=1e-4)
