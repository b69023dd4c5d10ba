"""Real DeepSpeed ZeRO-3 on two ranks learns the same with the adapter as without."""

import json
import re

import pytest

import jobs

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero3")
    status, output = jobs.finish(jobs.start_python(2, jobs.TESTS / "zero3_ranks.py", folder))
    assert status == 0, output
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize(
    "variant",
    [
        "adapter",
        "emulated GPU",
        "adapted after three steps",
        "saved and loaded with it",
        "saved with it, loaded without",
        "saved without it, loaded with",
    ],
)
def test_the_losses_are_deepspeeds_own(results, variant):
    assert len(results["baseline"]) == 16
    assert results[variant] == pytest.approx(results["baseline"], abs=1e-5)


def test_bfloat16_weights_follow_their_masters(results):
    # A master's last digit can tip a weight's rounding.
    assert results["bf16"][1] == pytest.approx(results["bf16"][0], abs=5e-3)


def test_deepspeeds_accessors_see_resident_masters(results):
    assert results["masters"][1] == pytest.approx(results["masters"][0], abs=1e-5)


def test_what_is_not_supported_is_refused_with_the_remedy(results):
    remedies = ['"stage": 3', '"device": "cpu"', "weight decay", "already", "allow_untested"]
    for refusal, remedy in zip(results["refusals"], remedies, strict=True):
        assert remedy in refusal


def test_the_example_learns(results):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", results["example"])]
    assert losses[0] > 4
    assert losses[-1] < 1
