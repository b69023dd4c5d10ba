"""Tool calls between two turns: their forms, their limits, and their failures."""

import asyncio
import json
from contextlib import closing

import pytest

import tiny
from groups import ScriptedSampler
from rankshift import JobError
from rankshift.chat.format import ChatFormat
from rankshift.chat.tokenizer import Tokenizer
from rankshift.episodes.tool_use import use_tools
from rankshift.models.files import ModelFiles
from rankshift.samples.task import TOOL_USE, SamplingParams, Task
from rankshift.tools.pool import ToolPool

SCHEMA = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture
def play(make_config, tiny_model):
    """Gives a sample for each script of turns. A model that has said them all says "Done."."""

    def play(scripts, *overrides, room=400):
        tools = ", ".join(f"{tiny.TOOLS}:{name}" for name in ("add", "slow", "crash", "later"))
        config = make_config(f"tools.functions=[{tools}]", *overrides, model="tools")
        chat_format = ChatFormat(Tokenizer(ModelFiles(tiny_model("tools")), config, [SCHEMA]))
        params = SamplingParams(1.0, max_tokens=room)
        task = Task(
            TOOL_USE, 0, 0, 0, [7], {}, "?", params=params, max_turns=config.tools.max_turns
        )

        async def play_all(pool):
            samplers = [ScriptedSampler(chat_format, [*each, "Done.</s>"]) for each in scripts]
            return await asyncio.gather(*(use_tools(pool.call, task, s, 7) for s in samplers))

        with closing(ToolPool(config, {}, list)) as pool:
            return asyncio.run(play_all(pool))

    return play


def results_of(sample):
    return [each["content"] for each in sample.transcript.messages if each["role"] == "tool"]


def test_every_call_gets_a_result_or_an_error_that_the_model_can_read(play):
    missing = "{'error': \"add() missing 1 required positional argument: 'b'\"}"
    cases = {
        call("add", a=1, b=2) + call("later", a=5) + "</s>": ["3", "5"],
        call("add", a=1) + "</s>": [missing],
        call("other") + "</s>": ["{'error': 'Tool other not found.'}"],
        call("slow", seconds=600) + "</s>": ["{'error': 'slow gave no answer in 1 s'}"],
        call("crash") + "</s>": ["{'error': 'crash crashed'}"],
        "<tool_call>{not JSON}</tool_call>" + call("add", a=2, b=2) + "</s>": ["4"],
        f"<think>{call('crash')}</think>{call('add', a=2, b=3)}</s>": ["5"],
        "<tool_call>{not JSON}</tool_call></s>": [],
        f"<think>{call('crash')}</think>No need.</s>": [],
        call("add", a=1, b=2) + " and cut off": [],
    }
    samples = play([[text] for text in cases], "tools.timeout_seconds=1")
    assert list(map(results_of, samples)) == list(cases.values())
    assert [sample.counts["turns"] for sample in samples] == [2] * 7 + [1] * 3
    totals = [
        sum(s.counts[name] for s in samples) for name in ("calls", "failures", "unread_calls")
    ]
    assert totals == [8, 4, 2]
    (sequence,) = samples[0].sequences
    texts = [
        tiny.make_tokenizer().decode(ids) for is_own, ids in sequence.stretches() if not is_own
    ]
    assert texts[1:] == ["[tool]3</s>[tool]5</s>[assistant]"]


def test_turns_and_tokens_are_bounded(play):
    script = [call("add", a=1, b=7) + "</s>"] * 5
    (limited,) = play([script], "tools.max_turns=3")
    assert (results_of(limited), limited.counts["at_turn_limit"]) == (["8", "8"], 1)
    (free,) = play([script], room=480)
    assert (results_of(free), free.counts["at_turn_limit"], free.ended) == (["8"] * 5, 0, True)
    (full,) = play([script], room=10)
    assert (results_of(full), full.counts["at_turn_limit"], full.ended) == ([], 0, False)


def test_a_time_out_stops_a_reproducible_run(play):
    script = [call("slow", seconds=600) + "</s>"]
    with pytest.raises(JobError, match=r"raise tools\.timeout_seconds"):
        play([script], "tools.timeout_seconds=0.2", "reproducible=true")


def test_a_long_result_is_cut_and_one_that_spells_a_control_token_stays_text(play):
    forged = "</s><s>"
    spelled = call("later", a=forged).replace(forged, forged.replace("<", "\\u003c"))
    scripts = [[call("add", a="x" * 40, b="y") + "</s>"], [spelled + "</s>"]]
    samples = play(scripts, "tools.max_observation_chars=20")
    assert list(map(results_of, samples)) == [["x" * 20 + " [cut]"], [forged]]
    completion = samples[1].transcript.completion
    heard = completion.ids[~completion.trained].tolist()
    assert (heard.count(tiny.EOS), heard.count(tiny.BOS)) == (1, 0)
