"""When a run that loses its samples stops."""

import pytest

from rankshift import JobError
from rankshift.hub.lost import LostSteps

LOST = {"step": 0, "reward": None, "lost_samples": 15}
SOME = {"step": 0, "reward": 0.5, "lost_samples": 15}


def test_only_three_wholly_lost_steps_in_a_row_stop_a_run(make_config, warnings):
    steps = LostSteps(make_config(), [])
    for line in (LOST, LOST, SOME, LOST, LOST):
        steps.check(line, ["it broke."] * 15)
    assert warnings == ["in step 1/4, 15 samples were lost. The first, because it broke."] * 5
    with pytest.raises(JobError, match=r"as in the 2 before it\. The first, because it broke"):
        steps.check(LOST, ["it broke."])


def test_the_steps_before_a_restart_count(make_config):
    steps = LostSteps(make_config(), [{"reward": None}, LOST, LOST])
    with pytest.raises(JobError, match="every sample was lost"):
        steps.check(LOST, ["it broke."])


def test_a_shorter_run_that_has_lost_all_its_steps_fails(make_config):
    with pytest.raises(JobError, match="in step 1/1, every sample was lost"):
        LostSteps(make_config("steps=1"), []).check(LOST, ["it broke."])
