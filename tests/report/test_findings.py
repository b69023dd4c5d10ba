"""Is it learning? On real runs that record_runs.py has made, and on curves made by hand."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from faulty_rewards import TURNS_BAD
from stored_runs import episode, group_at, store, write_run

from rankshift import cli
from rankshift.report.findings import History, findings_of
from rankshift.report.page import write_report
from rankshift.slurm import status
from rankshift.storage import files

RECORDED = Path(__file__).with_name("recorded")
HEALTHY = sorted(path.stem for path in RECORDED.glob("*-[0-9].json"))


def lines_of(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def recorded(name):
    found = json.loads((RECORDED / f"{name}.json").read_text())
    return History(**found | {key: lines_of(found[key]) for key in ("metrics", "evaluations")})


def alarms_of(history, steps=None):
    """Each alarm's first step by its name, as `status` has them after this many steps."""
    steps = steps or len(history.metrics)
    evaluations = [line for line in history.evaluations if line["step"] <= steps]
    so_far = replace(history, metrics=history.metrics[:steps], evaluations=evaluations)
    return {each.name: each.since for each in findings_of(so_far) if each.is_alarm}


def made_up(steps=40, groups=8, evaluations=(), **changes):
    """A healthy run that learns slowly, with some of its curves replaced."""
    columns = {
        "step": np.arange(steps),
        "reward": np.linspace(0.2, 0.5, steps),
        "reward_max": 1.0,
        "entropy": 1.0,
        "frac_reward_zero_std": 0.25,
        "completions/clipped_ratio": 0.0,
        "completions/same_ratio": 0.02,
        "grad_norm": 1.0,
    }
    columns |= {key.replace("__", "/"): values for key, values in changes.items()}
    lines = lines_of({key: np.broadcast_to(each, steps).tolist() for key, each in columns.items()})
    return History(lines, groups, evaluations=list(evaluations), held_out_samples={"": 100})


def names_of(history):
    return [finding.name for finding in findings_of(history)]


@pytest.mark.parametrize(
    ("run", "alarm", "said_by_step"),
    [
        ("flat", "flat_groups", 19),
        ("cap", "cut_off", 28),
        ("entropy", "entropy_collapse", 32),
        ("same", "same_answers", 31),
        ("loophole", "held_out_worsens", 27),
        ("too-fast", "reward_falls", 20),
    ],
)
def test_a_real_run_that_goes_wrong_gets_its_sentence_and_not_before(run, alarm, said_by_step):
    history = recorded(run)
    assert TURNS_BAD <= alarms_of(history)[alarm] <= TURNS_BAD + 6
    assert alarm in alarms_of(history, said_by_step + 1)
    assert not any(alarms_of(history, steps) for steps in range(1, TURNS_BAD + 1))


def test_a_loophole_is_named_with_both_its_curves():
    (finding,) = findings_of(recorded("loophole"))
    assert re.match("The reward rises, .* while the held-out reward falls", finding.sentence)


@pytest.mark.parametrize("run", HEALTHY)
def test_the_demo_and_the_examples_get_no_alarm_at_any_step(run):
    history = recorded(run)
    assert not any(alarms_of(history, steps + 1) for steps in range(len(history.metrics)))


def test_those_that_end_near_full_marks_are_called_solved_and_no_others():
    """Their last five rewards average 0.963 to 0.991. Next comes simon-2, with 0.949."""
    solved = [run for run in HEALTHY if "solved" in names_of(recorded(run))]
    assert solved == ["demo-0", "demo-1", "demo-2", "simon-0", "simon-1", "unit_tests-2"]


def test_a_run_that_earns_only_the_lesser_of_two_rewards_is_not_called_solved():
    assert names_of(recorded("stuck")) == ["entropy_collapse"]
    scores = {"rewards__format__mean": 1.0, "rewards__right__mean": 0.0}
    assert names_of(made_up(reward=1.0, frac_reward_zero_std=1.0, **scores)) == ["flat_groups"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "learning"),
        ({"steps": 4}, "too_early"),
        ({"reward": 0.3}, "no_gain"),
        ({"reward": 2.5, "reward_max": 2.5, "frac_reward_zero_std": 1.0}, "solved"),
        ({"reward": 0.2, "reward_max": 0.2, "rewards__only__mean": 1.0}, "solved"),
        ({"reward": np.linspace(10, 30, 40), "reward_max": 60}, "learning"),
        ({"reward": 1.0, "completions__same_ratio": 1.0}, "same_answers"),
        ({"completions__same_ratio": 1.0, "groups": 1}, "learning"),
        ({"completions__clipped_ratio": 0.9}, "cut_off"),
        ({"reward": 1.0, "completions__clipped_ratio": np.arange(40) > 20}, "cut_off"),
        ({"reward": 1.0, "completions__clipped_ratio": np.arange(40) > 0}, "solved"),
        ({"entropy": np.geomspace(1, 0.01, 40)}, "learning"),
        ({"frac_reward_zero_std": np.arange(40) > 33, "groups": 2}, "learning"),
        ({"frac_reward_zero_std": np.arange(40) < 30}, "learning"),
        ({"reward": None, "frac_reward_zero_std": 1.0, "teacher_kl": 2.0}, "no_gain"),
        ({"grad_norm": [1.0] * 35 + [None] * 5}, "not_finite"),
    ],
)
def test_each_rule_keeps_to_what_the_docs_say(changes, expected):
    assert names_of(made_up(**changes)) == [expected]


@pytest.mark.parametrize("seed", range(3))
def test_five_thousand_steps_of_noise_raise_no_alarm_and_a_late_fault_is_dated(seed):
    rng = np.random.default_rng(seed)
    held_out = enumerate(rng.binomial(100, 0.4, 100) / 100)
    evaluations = [{"step": 50 * n, "eval_reward": r, "eval_reward_std": 0.49} for n, r in held_out]
    reward = rng.binomial(16, 0.4, 5000) / 16
    history = made_up(5000, evaluations=evaluations, reward=reward)
    assert not any(alarms_of(history, steps) for steps in range(20, 5001, 249))
    flat = np.where(np.arange(5000) < 4990, rng.binomial(8, 0.3, 5000) / 8, 1)
    assert alarms_of(made_up(5000, frac_reward_zero_std=flat)) == {"flat_groups": 4990}


def test_a_supervised_run_is_judged_by_its_losses():
    lines = [{"step": step, "loss": 3 - step / 10, "grad_norm": 1.0} for step in range(30)]
    losses = [{"step": 10 * n, "eval_a_b_loss": loss} for n, loss in enumerate([3, 2, 2.1, 2.5])]
    assert names_of(History(lines[:20], 8, evaluations=losses[:3])) == ["learning"]
    (finding,) = findings_of(History(lines, 8, evaluations=losses))
    assert finding.sentence == (
        "The loss falls, from 2 to 0.3, while the held-out loss on a_b rises, from 2 at step 10 "
        "to 2.5: the model is overfitting."
    )


def test_status_and_the_report_say_the_same_and_name_a_checkpoint(make_config, tmp_path, capsys):
    config = make_config("steps=30", "rollout.prompts_per_step=8", "tracking.warn=false")
    lines = [line | {"step_time": 10} for line in recorded("flat").metrics]
    folder = write_run(tmp_path / "run", config, lines)
    folder.checkpoint(20).mkdir()
    assert "No checkpoint from before then is kept" in status.of_run(folder.root).text()
    for step in (5, 10, 15):
        folder.checkpoint(step).mkdir()
    cli.app(["status", str(folder.root)], standalone_mode=False)
    printed = capsys.readouterr().out
    assert "about 0:01:00 of work" in printed
    assert "warning: All groups are flat since step 15" in printed
    write_report([folder], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    advice = f"Branch from checkpoint.start_from={folder.checkpoint(10)}"
    assert (printed.count(advice), page.count(advice)) == (2, 2)
    assert page.index("All groups are flat") < page.index("<h2>Reward</h2>")


@pytest.mark.parametrize(("parents_rewards", "expected"), [(None, "reward_falls"), ([], "no_gain")])
def test_a_branch_on_a_new_task_is_not_held_against_its_parent(
    make_config, tmp_path, parents_rewards, expected
):
    config = make_config("steps=40", f"checkpoint.start_from={tmp_path}/a/checkpoints/step-000030")
    history = made_up(reward=np.where(np.arange(40) < 30, 0.8, 0.1), step_time=1)
    folder = write_run(tmp_path / "branch", config, history.metrics)
    parent = write_run(folder.parent, config)
    if parents_rewards is not None:
        manifest = parent.read_manifest()
        manifest["config"]["rewards"] = parents_rewards
        files.write_json(parent.manifest, manifest)
    assert [each.name for each in status.of_run(folder.root).findings] == [expected]


def test_a_mixture_is_judged_set_by_set_and_not_by_its_falling_mean():
    """The easy set gives way to a hard one, on which nothing is earned from step 20 on."""
    hard_share = np.linspace(0.5, 0.9, 40)
    hard_reward = np.where(np.arange(40) < 20, 0.05, 0)
    sets = {
        "easy": {"share": 1 - hard_share, "reward": 1.0, "frac_reward_zero_std": 1.0},
        "hard": {
            "share": hard_share,
            "reward": hard_reward,
            "frac_reward_zero_std": hard_reward == 0,
        },
        "retired": {"share": 0, "weight": 0},
    }
    columns = {f"sets__{name}__{key}": sets[name][key] for name in sets for key in sets[name]}
    history = made_up(reward=1 - hard_share, policy_version=np.arange(40), groups=32, **columns)
    found = [(each.set_name, each.name, each.since) for each in findings_of(history)]
    assert found == [
        ("hard", "reward_falls", 20),
        ("hard", "flat_groups", 20),
        ("easy", "solved", 0),
    ]


@pytest.mark.parametrize(("prompts", "expected"), [(4, "no_gain"), (400, "held_out_worsens")])
def test_a_fall_on_few_held_out_prompts_may_be_chance(make_config, tmp_path, prompts, expected):
    scores = [
        {"step": 20 * n, "eval_reward": r, "eval_reward_std": 0.5} for n, r in [(0, 0.75), (2, 0.5)]
    ]
    metrics = made_up(reward=0.5, step_time=1).metrics
    folder = write_run(tmp_path / "run", make_config("steps=40"), metrics, scores)
    store(folder, [group_at(40, n, [episode(0, ["?", "!"])]) for n in range(prompts)], "eval")
    assert [each.name for each in status.of_run(folder.root).findings] == [expected]
