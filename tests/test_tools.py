"""Tool calls between two turns: their forms, their limits, and their failures."""

import json
from collections import Counter
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

import tiny
from rankshift import InputError, JobError
from rankshift.models.files import ModelFiles
from rankshift.models.tokenizer import Tokenizer
from rankshift.rollout.episode import Episode, Stage, Strand
from rankshift.rollout.tool_format import ToolFormat
from rankshift.rollout.tool_turns import ToolTurns
from rankshift.samples import Sample

SCHEMA = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}
RESULT = {"role": "tool", "name": "add", "content": "3"}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture
def answer(make_config, tiny_model):
    """Gives the episode after one turn with these texts, and the text that each sample then has."""

    def answer(texts, *overrides, room=400, turns=1):
        tools = ", ".join(f"{tiny.TOOLS}:{name}" for name in ("add", "slow", "crash", "later"))
        config = make_config(f"tools.functions=[{tools}]", *overrides, model="tools")
        tokenizer = Tokenizer(ModelFiles(tiny_model("tools")), config, [SCHEMA])
        ids = [tokenizer.encode_rendered(text) for text in texts]
        samples = [Sample(each, [-1.0] * len(each), each[-1] == tiny.EOS) for each in ids]
        strands = [Strand(7, sample, Stage.DONE, turns) for sample in samples]
        for sample in samples:
            sample.columns["token_versions"] = [0] * len(sample.ids)
        episode = Episode((0, 0), None, len(ids), dict(enumerate(strands)), {}, [1], room)
        with closing(ToolTurns(config, tokenizer, {}, list, None)) as runner:
            calling = {n: s for n, s in enumerate(strands) if runner.read(episode, s)}
            runner.answer(replace(episode, strands=calling))
        assert all(s.ids[: len(own)] == own for s, own in zip(samples, ids, strict=True))
        added = [
            tokenizer.decode(s.ids[len(own) :], False) for s, own in zip(samples, ids, strict=True)
        ]
        return episode, [
            text.removeprefix("[tool]").removesuffix("</s>[assistant]") for text in added
        ]

    return answer


def test_every_call_gets_a_result_or_an_error_that_the_model_can_read(answer):
    cases = {
        call("add", a=1, b=2) + call("later", a=5) + "</s>": "3</s>[tool]5",
        call("add", a=1)
        + "</s>": "{'error': \"add() missing 1 required positional argument: 'b'\"}",
        call("other") + "</s>": "{'error': 'Tool other not found.'}",
        call("slow", seconds=600) + "</s>": "{'error': 'slow gave no answer in 1 s'}",
        call("crash") + "</s>": "{'error': 'crash crashed'}",
        "<tool_call>{not JSON}</tool_call></s>": "",
        call("add", a=1, b=2) + " and cut off": "",
    }
    episode, results = answer(cases, "tools.timeout_seconds=1")
    assert results == list(cases.values())
    counts = sum((strand.counts for strand in episode.strands.values()), Counter())
    assert episode.at(Stage.SAMPLING) == [0, 1, 2, 3, 4]
    assert (counts["calls"], counts["failures"]) == (6, 4)
    assert [m["role"] for m in episode.strands[0].chat] == ["assistant", "tool", "tool"]


def test_turns_and_tokens_are_bounded(answer):
    text = call("add", a=1, b=2) + "</s>"
    last, results = answer([text], "tools.max_turns=3", turns=3)
    assert (last.at(Stage.DONE), last.strands[0].counts, results) == ([0], {}, [""])
    full, results = answer([text], room=20)
    assert (full.at(Stage.DONE), full.strands[0].sample.ended, results) == ([0], False, [""])


def test_a_time_out_stops_a_reproducible_run(answer):
    with pytest.raises(JobError, match=r"raise tools\.timeout_seconds"):
        answer(
            [call("slow", seconds=600) + "</s>"], "tools.timeout_seconds=0.2", "reproducible=true"
        )


def tool_format(make_config, tiny_model, template, end):
    config = make_config(f"model.chat_template={TEMPLATES / template}.jinja")
    tokenizer = Tokenizer(ModelFiles(tiny_model("like_llama")), config, [SCHEMA])
    tokenizer.backend.add_special_tokens({"eos_token": end})
    tokenizer.eos_ids = frozenset([tokenizer.backend.eos_token_id])
    return tokenizer, ToolFormat(tokenizer)


@pytest.mark.parametrize(
    ("template", "end"),
    [("qwen2_5", "<|im_end|>"), ("qwen3", "<|im_end|>"), ("llama3_1", "<|eot_id|>")],
)
def test_appended_ids_spell_what_a_real_template_would(make_config, tiny_model, template, end):
    tokenizer, tools = tool_format(make_config, tiny_model, template, end)
    tools.check()
    chat = [
        {"role": "user", "content": "1 + 2?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
    ]
    prompt, whole = tokenizer.render(chat[:1]), tokenizer.render([*chat, RESULT])
    turn, _, rest = whole.removeprefix(prompt).partition(end)
    assert tools.read(tokenizer.encode_rendered(turn + end), []) == chat[1]
    assert tokenizer.decode(tools.results([RESULT]), False) == rest


def test_a_message_in_parts_reads_as_its_text_under_llamas_template(make_config, tiny_model):
    tokenizer, _ = tool_format(make_config, tiny_model, "llama3_1", "<|eot_id|>")
    parts = [{"type": "text", "text": "Name a fruit."}]
    ids = [tokenizer.encode([{"role": "user", "content": c}]) for c in (parts, "Name a fruit.")]
    assert ids[0] == ids[1]


def test_another_form_of_call_needs_the_tokenizers_response_template(make_config, tiny_model):
    from trl.chat_template_utils import add_response_schema

    tokenizer, tools = tool_format(make_config, tiny_model, "qwen3_5_nothink", "<|im_end|>")
    with pytest.raises(InputError, match="Save its tokenizer with a response_template"):
        tools.check()
    add_response_schema(tokenizer.backend)
    tools.check()
