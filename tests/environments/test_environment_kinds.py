"""How a class draws its tasks and what it returns, in its own processes and without a job."""

import asyncio
import json
import random
import time
from contextlib import closing

import pytest

import tiny
from rankshift import InputError, load_config
from rankshift.data.dataset import Dataset, Reader
from rankshift.environments import live
from rankshift.environments.adapter import TurnReport
from rankshift.preflight.environment import EnvironmentCheck
from rankshift.tools.functions import Tools
from rankshift.tools.observations import with_observation
from scripted_episodes import forks_of, play

pytestmark = pytest.mark.engines
FILE = tiny.TOOLS.with_name("environment_kinds.py")
BLOCKS = [{"type": "text", "text": "Red "}, {"type": "text", "text": "wins."}]


def config_of(name, **arguments):
    tools = {"environment": f"{FILE}:{name}", "environment_args": arguments}
    return load_config({"output": "/run", "steps": 1, "model": {"name": "a/b"}, "tools": tools})


def first_text(forks, seed, **row):
    return play(forks, row, [], seed)["shown"][0][1]


def check(config, data):
    with closing(EnvironmentCheck(config, {}, runs_here=True)) as environment:
        environment.try_out(data)


@pytest.mark.parametrize(
    "source",
    ["nested", "generator", "legacy", "torch", "torch generator", "module", "seeded numpy"],
)
def test_tasks_follow_the_samples_seed_whichever_generator_draws_them(source):
    with forks_of(config_of("SamplingParams", source=source)) as forks:
        tasks = [first_text(forks, seed) for seed in (1, 2, 3, 4, 1)]
    assert len(set(tasks)) == 4
    assert tasks[0] == tasks[-1]


@pytest.mark.parametrize("source", ["unseeded module", "seeded random"])
def test_episodes_do_not_inherit_one_state_of_a_generator(source):
    with forks_of(config_of("SamplingParams", source=source)) as forks:
        assert len({first_text(forks, seed) for seed in range(4)}) == 4


def test_the_global_generator_has_the_samples_seed_itself():
    with forks_of(config_of("SamplingParams", source="random")) as forks:
        assert first_text(forks, 7) == str(random.Random(7).random())


def test_what_a_class_draws_as_it_is_built_or_from_its_row_stays_as_it_is():
    expected = f"{random.Random(0).random()} {random.Random(5).random()}"
    with forks_of(config_of("SeedsItself")) as forks:
        assert play(forks, {"seed": 5}, [], seed=1)["shown"] == [["user", expected]]


@pytest.mark.parametrize("name", ["Counting", "Cycling", "Popping", "Global"])
def test_a_class_that_goes_through_its_tasks_is_told_how_to_draw_them(name):
    with pytest.raises(InputError, match=r"the same task.*random\.choice"):
        check(config_of(name), Dataset.of_tasks(None))


@pytest.mark.parametrize("name", ["KeepsStatistics", "CountsAndDraws"])
def test_a_class_that_only_counts_its_episodes_runs(name):
    config = config_of(name)
    check(config, Dataset.of_tasks(None))
    with forks_of(config) as forks:
        assert first_text(forks, 0) in ("Your move.", f"Round 1: {random.Random(0).choice('ab')}")


def test_a_class_is_not_reset_for_a_trial_without_cause(make_config, tmp_path):

    resets = tmp_path / "resets"
    check(config_of("NotesItsResets", path=str(resets)), Reader(make_config().data).read())
    assert not resets.exists()


@pytest.fixture(scope="module")
def showing():
    with forks_of(config_of("Showing")) as forks:
        yield forks


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (BLOCKS, "Red wins."),
        ([{"type": "file", "name": "a"}], "[{'type': 'file', 'name': 'a'}]"),
        ([1, 2], "[1, 2]"),
        ([], "[]"),
    ],
)
def test_content_blocks_are_read_as_their_text_and_other_lists_are_printed(showing, value, text):
    shown = play(showing, {"shown": value}, [("look", {}), "a move", "another"])["shown"]
    assert shown == [["user", text], ["tool", text], ["user", text]]


def test_an_image_is_refused_and_not_dropped(showing):
    with pytest.raises(InputError, match="content of type 'image'"):
        play(showing, {"shown": [*BLOCKS, {"type": "image", "image": "a.png"}]}, [])


def test_a_plain_tools_content_blocks_are_read_as_text_too():
    tools = Tools((["json:loads"], 30), {})
    assert tools.call("loads", {"s": json.dumps(BLOCKS)}, 100) == ("Red wins.", False)
    with pytest.raises(InputError, match="content of type 'image'"):
        tools.call("loads", {"s": '[{"type": "image"}]'}, 100)


def chat(*pairs):
    return [{"role": role, "content": text} for role, text in map(str.split, pairs)]


@pytest.mark.parametrize(
    ("prompt", "observation", "system_prompt", "expected"),
    [
        ("a", "b", "s", "ab"),
        ("", "b", None, chat("user b")),
        ("", "b", "s", chat("system s", "user b")),
        (chat("system s", "user a"), "b", "s", chat("system s", "user ab")),
        ("", chat("system t", "user b"), None, chat("system t", "user b")),
        ("a", chat("system t", "user b"), None, chat("system t", "user ab")),
        (
            chat("user a"),
            chat("user b", "assistant c", "user d"),
            None,
            chat("user ab", "assistant c", "user d"),
        ),
        (
            "",
            chat("system t", "user b"),
            "s",
            [{"role": "system", "content": "s\n\nt"}, *chat("user b")],
        ),
    ],
)
def test_what_reset_returns_joins_the_prompt(prompt, observation, system_prompt, expected):
    assert with_observation(prompt, observation, system_prompt) == expected


def test_more_samples_can_wait_for_a_session_than_a_rank_has_threads(monkeypatch, tmp_path):
    monkeypatch.setattr(live, "_MOST_WAITING", 2)
    kiosk = f"tools.environment={FILE.with_name('environments.py')}:Kiosk"
    config = load_config(config_of("Kiosk", folder=str(tmp_path), places=1), [kiosk])

    async def episode(seed):
        async with environments.start({}, seed) as environment:
            await asyncio.sleep(0.1)
            score, _ = await environment.finish(TurnReport(1, ""), seed)
            return score

    async def all_episodes():
        return await asyncio.wait_for(asyncio.gather(*map(episode, range(8))), timeout=60)

    with closing(live.LiveEnvironments(config, {}, None, False, lambda: None)) as environments:
        scores = asyncio.run(all_episodes())
    assert scores == [random.Random(seed).randrange(10, 1000) / 1000 for seed in range(8)]


def test_an_environments_own_tasks_go_on_while_the_model_generates():
    with forks_of(config_of("Heartbeat")) as forks:
        fork = forks.start()
        fork.ask("reset", {}, 0)
        time.sleep(2)
        longest_pause_s, _ = fork.ask("finish", TurnReport(1, ""), False)
    assert longest_pause_s < 1
