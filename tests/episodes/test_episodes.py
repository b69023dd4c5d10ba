"""Chats of several turns: their sequences, how those are stored, and an episode of the user's."""

import asyncio
import io
from contextlib import suppress

import h5py
import numpy as np
import pytest

import jobs
import rankshift
from chat_templates import base_tokenizer, tool, with_template
from groups import ScriptedSampler, group_of, sample_of
from rankshift.chat.format import ChatFormat
from rankshift.episodes.chat import Chat
from rankshift.episodes.group_state import GroupState, SampleSampler
from rankshift.preflight.inputs import check_inputs
from rankshift.samples.group import Group
from rankshift.samples.task import TOOL_USE, SamplingParams, Task
from rankshift.schedule.messages import GroupId
from rankshift.storage import trajectories

QUESTION = [{"role": "user", "content": "What is 5 + 7?"}]
TASK = Task(TOOL_USE, 0, 0, 0, [7], {}, QUESTION, params=SamplingParams(1.0, max_tokens=500))
AGAIN = {"role": "user", "content": "Again.</s>"}
ADD = tool("add", a="integer", b="integer")
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 5, "b": 7}}\n</tool_call>'
THINKING_TURNS = {
    "qwen3": "<think>\nHm.\n</think>\n\n{}<|im_end|>",
    "qwen3_5_think": "Hm.\n</think>\n\n{}<|im_end|>",
    "nemotron_3_nano": "Hm.\n</think>\n{}<|im_end|>",
    "glm4_7": "Hm.</think>{}<|user|>",
    "gemma4_v5": "<|channel>thought\nHm.\n<channel|>{}<turn|>",
    "gptoss": (
        "<|channel|>analysis<|message|>Hm.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>{}<|return|>"
    ),
    "deepseek_r1_distill": "Hm.</think>{}</s>",
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return base_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def converse(tokenizer, turns, replies):
    """Returns the sample, and the context of each of its turns."""
    sampler = ScriptedSampler(ChatFormat(tokenizer), turns)

    async def episode():
        chat = Chat(TASK, sampler, 7)
        await chat.sample()
        for reply in replies:
            assert chat.add([reply])
            await chat.sample()
        return chat.to_sample()

    return asyncio.run(episode()), sampler.contexts


@pytest.mark.parametrize("name", THINKING_TURNS)
def test_where_a_template_drops_thinking_each_turn_is_trained_in_the_context_that_it_gives(
    base, name
):
    tokenizer = with_template(base, name)
    answers = ["11", "13", "12"]
    turns = [THINKING_TURNS[name].format(answer) for answer in answers]
    sample, contexts = converse(tokenizer, turns, [AGAIN, AGAIN])
    chat = list(QUESTION)
    for sequence, context, turn, answer in zip(
        sample.sequences, contexts, turns, answers, strict=True
    ):
        expected = tokenizer.backend.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=False
        )
        assert tokenizer.decode(context, skip_special=False) == expected
        assert tokenizer.backend.eos_token_id not in context
        assert sequence.ids[~sequence.trained].tolist() == context
        assert sequence.of_trained("ids").tolist() == tokenizer.encode_rendered(turn)
        chat += [{"role": "assistant", "content": answer}, AGAIN]


@pytest.mark.parametrize(
    ("name", "settings", "turn"),
    [
        pytest.param("qwen2_5", {}, "<think>Hm.</think>12", id="it knows no thinking"),
        pytest.param("qwen3", {"enable_thinking": False}, "12", id="thinking is off"),
        pytest.param("qwen3_6", {"preserve_thinking": True}, "Hm.</think>12", id="it is kept"),
    ],
)
def test_otherwise_a_chat_is_one_sequence(base, name, settings, turn):
    turns = [turn + "<|im_end|>"] * 3
    sample, contexts = converse(with_template(base, name, **settings), turns, [AGAIN, AGAIN])
    (sequence,) = sample.sequences
    assert sequence.ids[: len(contexts[-1])].tolist() == contexts[-1]


def test_thinking_stays_through_tool_calls_and_goes_when_the_user_speaks(base):
    tokenizer = with_template(base, "qwen3", [ADD])
    turns = [THINKING_TURNS["qwen3"].format(text) for text in (CALL, "12", "12")]
    result = {"role": "tool", "name": "add", "content": "12"}
    again = {"role": "user", "content": "Again."}
    sample, contexts = converse(tokenizer, turns, [result, again])
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"a": 5, "b": 7}}}]
    chat = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, result]
    chat += [{"role": "assistant", "content": "12"}, again]
    expected = tokenizer.backend.apply_chat_template(
        chat, tools=[ADD], add_generation_prompt=True, return_dict=False
    )
    assert [sum(own for own, _ in each.stretches()) for each in sample.sequences] == [2, 1]
    assert contexts[-1] == expected


def test_a_group_shares_what_all_its_sequences_begin_with(base):
    tokenizer = with_template(base, "qwen3_5_think")
    turns = [THINKING_TURNS["qwen3_5_think"].format(12)] * 2
    sample, contexts = converse(tokenizer, turns, [AGAIN])
    silent = Chat(TASK, ScriptedSampler(ChatFormat(tokenizer), []), 8).to_sample()
    group = Group.of(TASK, [sample, silent], version=0)
    (stored,) = trajectories.decode(trajectories.encode([group]))
    # The first turn's prompt opens the thinking, which the second one's has dropped.
    assert tokenizer.decode(stored.prompt_ids.tolist(), False).endswith("<|im_start|>assistant\n")
    for sequence, context in zip(stored.samples[0].sequences, contexts, strict=True):
        assert [*stored.prompt_ids, *sequence.ids[~sequence.trained]] == context
    assert list(map(len, stored.samples[1].sequences)) == [0]


def test_a_column_that_rankshift_does_not_know_is_stored_under_its_name():
    samples = [sample_of([1, 2]), sample_of([3])]
    samples[0].sequences[0].tokens["value"] = np.array([0.5, 1.5], np.float16)
    image = trajectories.encode([group_of([9], samples)])
    with h5py.File(io.BytesIO(image)) as file:
        assert (file["value"].dtype, file["value"][()].tolist()) == (np.float16, [0.5, 1.5, 0])
    (group,) = trajectories.decode(image)
    assert [each.tokens["value"].tolist() for each in group.sequences] == [[0.5, 1.5], [0]]


@pytest.mark.parametrize("source", ["def f(task, sampler, seed): ...", "async def f(task): ..."])
def test_a_function_that_is_no_episode_is_refused_before_step_0(make_config, tmp_path, source):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(rankshift.InputError, match=r"as `async def f\(task, sampler, seed\)`"):
        check_inputs(make_config(f"rollout.episode={tmp_path}/mine.py:f"))


def test_an_episode_that_gives_up_a_turn_is_named(base):
    group = GroupState(GroupId(0, 0), TASK, version=0, home=0, on_change=id)
    sampler = SampleSampler(group, 0, ChatFormat(with_template(base, "qwen3")))

    async def impatient():
        with suppress(TimeoutError):
            await asyncio.wait_for(Chat(TASK, sampler, 7).sample(), 0.01)
        await Chat(TASK, sampler, 7).sample()

    with pytest.raises(rankshift.JobError, match="has given up a turn"):
        asyncio.run(impatient())


def test_the_example_of_an_episode_is_one_short_file():
    assert len((jobs.ROOT / "examples/critique.py").read_text().splitlines()) < 60
