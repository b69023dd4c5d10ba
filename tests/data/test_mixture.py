"""The mix of a run's sets, and the rows that each set gives."""

import random
from collections import Counter

import numpy as np
import pytest

import rankshift
from rankshift.data.dataset import Dataset
from rankshift.data.mixture import Mixture
from rankshift.hub.tasks import TrainingTasks

STEPS = 40


def worst_error(weights, prompts):
    """Return how far a set's count is from its weight's, at most, over any 10 steps."""
    schedules = [each if isinstance(each, dict) else {0: each} for each in weights.values()]
    exact = np.array([np.interp(range(STEPS), list(s), list(s.values())) for s in schedules])
    exact *= prompts / exact.sum(axis=0)
    mixture = Mixture(weights, prompts)
    steps = [Counter(name for name, _ in mixture.places(step)) for step in range(STEPS)]
    counts = np.array([[step[name] for step in steps] for name in weights])
    assert (counts.sum(axis=0) == prompts).all()
    assert not counts[exact == 0].any()
    windows = np.lib.stride_tricks.sliding_window_view(counts - exact, 10, axis=1)
    return abs(windows.sum(axis=2)).max()


def test_over_any_10_steps_a_set_is_within_one_prompt_of_its_weight():
    rng = random.Random(0)
    for _ in range(100):
        count = rng.choice([2, 3, 5, 12])
        weights = {f"set{n}": rng.choice([rng.random(), 1, 3, 0.01]) for n in range(count)}
        assert worst_error(weights, rng.choice([1, 3, 8, 33])) < 1, weights


def test_that_holds_while_sets_fade_in_and_out():
    rng = random.Random(0)
    for _ in range(100):
        weights = {"steady": rng.randint(1, 5)}
        for name in ("a", "b", "c")[: rng.randint(1, 3)]:
            first = {rng.choice([0, 5]): rng.choice([0, 1, 2])}
            weights[name] = first | {rng.choice([10, 12, 30]): rng.choice([0, 1, 5])}
        assert worst_error(weights, rng.choice([2, 5, 8, 32])) < 1, weights


def test_a_rare_set_gets_its_share_in_the_long_run():
    assert Mixture({"common": 999, "rare": 1}, 4).before(1000) == {"common": 3996, "rare": 4}


def test_each_update_of_a_step_has_each_set():
    names = [name for name, _ in Mixture({"a": 3, "b": 1}, 16).places(0)]
    assert [names[start : start + 4].count("b") for start in range(0, 16, 4)] == [1] * 4


def tasks_of(sizes, seed=0):
    sets = {name: {"path": f"/{name}.csv"} for name in sizes}
    values = {"output": "/run", "steps": STEPS, "model": {"name": "a/b"}, "data": {"sets": sets}}
    config = rankshift.load_config(values, ["rollout.prompts_per_step=4", f"seed={seed}"])
    data = {name: Dataset.of_tasks([""] * size) for name, size in sizes.items()}
    return TrainingTasks(config, data, {})


def order_of(tasks, steps=range(STEPS), draw=0):
    found = [tasks.at(step, position, draw) for step in steps for position in range(4)]
    return [(task.set_name, task.row_number) for task in found]


def test_a_small_set_starts_over_with_a_new_shuffle():
    rows = [row for name, row in order_of(tasks_of({"small": 8, "large": 99})) if name == "small"]
    passes = [tuple(rows[start : start + 8]) for start in range(0, len(rows), 8)]
    assert [sorted(each) for each in passes] == [list(range(8))] * 10
    assert len(set(passes)) == 10


def test_sets_of_one_size_do_not_go_in_step():
    order = order_of(tasks_of({"en": 80, "fr": 80}))
    assert [row for name, row in order if name == "en"] != [r for n, r in order if n == "fr"]


@pytest.mark.parametrize("names", ["abc", "cab"])
def test_a_step_needs_none_before_it_and_does_not_depend_on_the_order_in_the_file(names):
    whole = order_of(tasks_of(dict.fromkeys("abc", 9)))
    assert order_of(tasks_of(dict.fromkeys(names, 9)), [25]) == whole[100:104]
    assert order_of(tasks_of(dict.fromkeys(names, 9), seed=1)) != whole


def test_a_flat_groups_place_goes_to_another_row_of_its_set():
    tasks = tasks_of({"a": 2, "b": 50})
    for (name, row), (again, other) in zip(order_of(tasks), order_of(tasks, draw=1), strict=True):
        assert again == name
        assert other != row
