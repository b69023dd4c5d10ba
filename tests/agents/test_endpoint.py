"""The real SDKs against the endpoint, with a model whose turns are scripted."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import anthropic
import openai
import psutil
import pytest

from chat_templates import base_tokenizer, call, with_template
from groups import ScriptedSampler
from own_work import own_agents
from rankshift.agents import endpoint as endpoint_module
from rankshift.agents.endpoint import MOST_BODY_BYTES, Endpoint
from rankshift.agents.tree import to_sample
from rankshift.chat.format import ChatFormat
from rankshift.episodes.agent_calls import AgentCalls
from rankshift.samples.task import AGENT, SamplingParams, Task

HELLO = [{"role": "user", "content": "Hello."}]
END = "<|im_end|>"


class Model(ScriptedSampler):
    def __init__(self, chat_format, texts):
        super().__init__(chat_format, texts)
        self.requests = []
        self.pause_s = 0

    async def generate(self, context, params, seed):
        self.requests.append((params, seed))
        await asyncio.sleep(self.pause_s)
        return await super().generate(context, params, seed)


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    base = base_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    base.context = base.longest_prompt = 9000
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()

    @contextmanager
    def episode(turns, template="qwen3", max_tokens=5000):
        tokenizer = with_template(base, template)
        model = Model(ChatFormat(tokenizer), turns)
        task = Task(AGENT, 0, 0, 0, [7], params=SamplingParams(0.7, max_tokens=max_tokens))
        calls = AgentCalls(task, model, 7, 100, lambda: None)
        with endpoint.serving(calls) as key:
            access = {"base_url": endpoint.base_url, "api_key": key, "max_retries": 0}
            with openai.OpenAI(**access) as one, anthropic.Anthropic(**access) as other:
                yield SimpleNamespace(
                    openai=one,
                    anthropic=other,
                    access=access,
                    model=model,
                    tokenizer=tokenizer,
                    port=endpoint.port,
                    sample=lambda same_bits=False: to_sample(calls.answered, "", same_bits),
                )

    with closing(Endpoint()) as endpoint:
        asyncio.run_coroutine_threadsafe(endpoint.start(), loop).result()
        yield episode
    loop.call_soon_threadsafe(loop.stop)


def ask(client, *texts, **settings):
    roles = ("user", "assistant")
    messages = [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]
    return client.chat.completions.create(model="gpt", messages=messages, **settings).choices[0]


def trained_texts(episode, sequence):
    return [episode.tokenizer.decode(ids, False) for own, ids in sequence.stretches() if own]


def json_call(a, b):
    return f'<tool_call>\n{{"name": "add", "arguments": {{"a": {a}, "b": {b}}}}}\n</tool_call>'


def xml_call(a, b):
    parameters = f"<parameter=a>\n{a}\n</parameter>\n<parameter=b>\n{b}\n</parameter>\n"
    return f"<tool_call>\n<function=add>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_a_tool_loop_of_ten_turns_is_one_sequence_and_the_templates_own_text(serve, sdk, stream):
    turns = [
        f"<think>\nStep {n}.\n</think>\n\n{json_call(n, 1)}\n{json_call(n, 2)}{END}"
        for n in range(9)
    ]
    turns.append(f"<think>\nDone.\n</think>\n\nIt is 10.{END}")
    thinking = {"thinking": {"type": "adaptive"}} if sdk == "anthropic" else {}
    with serve(turns) as episode:
        loop = getattr(own_agents, f"{sdk}_loop")
        answer = loop(getattr(episode, sdk), "Count.", 10, stream, max_tokens=500, **thinking)
    chat = [{"role": "user", "content": "Count."}]
    for n in range(9):
        calls = [call("add", a=n, b=1), call("add", a=n, b=2)]
        said = {"content": "", "reasoning_content": f"Step {n}.", "tool_calls": calls}
        chat.append({"role": "assistant"} | said)
        chat += [{"role": "tool", "content": str(n + b)} for b in (1, 2)]
    expected = episode.tokenizer.backend.apply_chat_template(
        chat, tools=own_agents.FOR_OPENAI, add_generation_prompt=True, tokenize=False
    )
    sample = episode.sample()
    (sequence,) = sample.sequences
    assert answer == sample.transcript.said[-1].answer == "It is 10."
    assert episode.tokenizer.decode(sequence.ids.tolist(), False) == expected + turns[-1]
    assert trained_texts(episode, sequence) == turns
    assert (sample.ended, sample.counts["turns"], sample.counts["forks"]) == (True, 10, 0)


HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
FORMATS = {
    "qwen3_5_think": (f"Hm.\n</think>\n\n{xml_call(3, 4)}{END}", f"Hm.\n</think>\n\n7{END}"),
    "llama3_1": ('{"name": "add", "parameters": {"a": 3, "b": 4}}<|eot_id|>', "7<|eot_id|>"),
    "gptoss": (
        HARMONY + 'commentary to=functions.add json<|message|>{"a": 3, "b": 4}<|call|>',
        HARMONY + "final<|message|>7<|return|>",
    ),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("template", FORMATS)
def test_an_agent_library_runs_unchanged_under_each_form_of_call(serve, template, stream):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def run(access):
        async with openai.AsyncOpenAI(**access) as client:
            model = OpenAIChatModel("policy", provider=OpenAIProvider(openai_client=client))
            agent = Agent(model, instructions="Be brief.", tools=[own_agents.add])
            if not stream:
                return (await agent.run("3 + 4?")).output
            async with agent.run_stream("3 + 4?") as result:
                return await result.get_output()

    calling, answering = FORMATS[template]
    with serve([calling, calling, answering], template) as episode:
        assert asyncio.run(run(episode.access)) == "7"
    (sequence,) = episode.sample().sequences
    assert trained_texts(episode, sequence) == [calling, calling, answering]


def test_a_turn_that_two_calls_go_on_from_is_trained_once_and_is_context_to_both(serve):
    turns = [f"{word}{END}" for word in ("Draft", "Because", "Since", "Title", "Verdict")]
    with serve(turns, "qwen2_5") as episode:
        ask(episode.openai, "Write.")
        ask(episode.openai, "Write.", " Draft\n", "Why?")
        ask(episode.openai, "Write.", "Draft", "Why not?")
        ask(episode.openai, "Write.", "An edited draft", "A title?")
        ask(episode.openai, "Because Since Title")
    for same_bits in (False, True):
        sample = episode.sample(same_bits)
        trained = [text for each in sample.sequences for text in trained_texts(episode, each)]
        assert sorted(trained) == sorted(turns)
        assert sample.transcript.messages == [{"role": "assistant", "content": "Verdict"}]
        assert (len(sample.sequences), sample.counts["forks"]) == (4, 3)
        wholes = [each.ids.tolist() for each in sample.sequences]
        for context, turn in zip(episode.model.contexts, turns, strict=True):
            ids = context + episode.tokenizer.encode_rendered(turn)
            assert any(whole[: len(ids)] == ids for whole in wholes)


def test_a_template_that_drops_thinking_begins_a_sequence_and_that_is_no_fork(serve):
    turns = [f"<think>\nHm.\n</think>\n\n{number}{END}" for number in (11, 12)]
    with serve(turns) as episode:
        assert ask(episode.openai, "5 + 7?").message.reasoning_content == "Hm."
        ask(episode.openai, "5 + 7?", "11", f"No.{END}")
    sample = episode.sample()
    context = episode.model.contexts[1]
    assert "Hm." not in episode.tokenizer.decode(context, False)
    # Two users' messages and a turn have ended. The user's own spelling of the token is text.
    assert context.count(episode.tokenizer.backend.convert_tokens_to_ids(END)) == 3
    assert (len(sample.sequences), sample.counts["forks"]) == (2, 0)
    assert [each["content"] for each in sample.transcript.messages] == ["11", f"No.{END}", "12"]


def test_max_tokens_and_stop_are_obeyed_and_the_runs_temperature_holds(serve):
    turns = [f"Act.\nSeen: a lie{END}", f"One two three four five{END}", f"Done. Bye{END}"]
    with serve(turns, "qwen2_5") as episode:
        first = ask(episode.openai, "Go.", stop=["lie", "\nSeen:"], temperature=0, seed=3)
        second = ask(episode.openai, "Go.", "Act.\nSeen:", "A tree.", max_completion_tokens=3)
        texts = ["Go.", "Act.\nSeen:", "A tree.", second.message.content, "On."]
        messages = [
            {"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)
        ]
        third = episode.anthropic.messages.create(
            model="claude", max_tokens=50, messages=messages, stop_sequences=[" Bye"]
        )
    assert (first.message.content, first.finish_reason) == ("Act.", "stop")
    assert second.finish_reason == "length"
    assert (third.content[0].text, third.stop_sequence) == ("Done.", " Bye")
    (sequence,) = episode.sample().sequences
    cut = episode.tokenizer.decode(episode.tokenizer.encode_rendered(turns[1])[:3])
    assert trained_texts(episode, sequence) == ["Act.\nSeen:", cut, "Done. Bye"]
    assert {params.temperature for params, _ in episode.model.requests} == {0.7}


def test_anthropics_prefill_billing_line_and_count_of_tokens(serve):
    with serve([f" is 7{END}", f"Yes{END}", f"No{END}"], "qwen2_5") as episode:
        messages = [*HELLO, {"role": "assistant", "content": "The sum"}]
        request = {"model": "claude", "messages": messages, "system": "Be brief."}
        counted = episode.anthropic.messages.count_tokens(**request).input_tokens
        for number, answer in enumerate(["The sum is 7", "Yes", "No"]):
            request["system"] = f"x-anthropic-billing-header: cch={number}\nBe brief."
            episode.anthropic.messages.create(max_tokens=50, **request)
            del messages[2 * number + 1 :]
            messages += [{"role": "assistant", "content": answer}, *HELLO]
    opening = episode.tokenizer.decode(episode.model.contexts[0], False)
    assert opening.startswith("<|im_start|>system\nBe brief.")
    assert opening.endswith("assistant\nThe sum")
    assert counted == len(episode.model.contexts[0])
    assert len(episode.sample().sequences) == 1


def test_a_calls_seed_follows_from_its_prompt_and_how_often_that_came(serve):
    seeds = []
    for prompts in ("aab", "baa"):
        with serve([END] * 3) as episode:
            for prompt in prompts:
                ask(episode.openai, prompt)
        seeds.append([seed for _, seed in episode.model.requests])
    assert len(set(seeds[0])) == 3
    assert seeds[1] == [seeds[0][2], seeds[0][0], seeds[0][1]]


def test_a_retry_gets_the_first_answer_and_an_equal_call_a_new_one(serve):
    with serve([f"{word}{END}" for word in ("One", "Two", "Three")]) as episode:
        assert ask(episode.openai, "Hi.").message.content == "One"
        assert ask(episode.openai, "Hi.").message.content == "Two"
        # The SDK gives up, and tries again, until the model has answered.
        episode.model.pause_s = 0.3
        impatient = episode.openai.with_options(timeout=0.2, max_retries=9)
        assert ask(impatient, "Slowly.").message.content == "Three"
    assert len(episode.model.requests) == len(episode.sample().sequences) == 3


def test_a_slow_turn_keeps_each_kind_of_connection_alive(serve, monkeypatch):
    monkeypatch.setattr(endpoint_module, "KEEP_ALIVE_SECONDS", 0.01)
    with serve([f"Hi{END}"] * 5) as episode:
        episode.model.pause_s = 0.1
        raw = episode.openai.chat.completions.with_raw_response.create(model="m", messages=HELLO)
        assert raw.http_response.text.startswith("\n")
        loops = [(own_agents.openai_loop, episode.openai)]
        loops.append((own_agents.anthropic_loop, episode.anthropic))
        with ThreadPoolExecutor(4) as threads:
            answers = [threads.submit(f, c, "Hi", 1, s) for f, c in loops for s in (False, True)]
            assert [each.result() for each in answers] == ["Hi"] * 4


def test_no_key_a_finished_key_and_a_large_body_are_refused_and_only_loopback_is_served(serve):
    with serve([]) as finished:
        pass
    with serve([]) as episode:
        for key in (finished.access["api_key"], "x"):
            with pytest.raises(openai.AuthenticationError, match="no episode"):
                ask(episode.openai.with_options(api_key=key), "Hi.")
            with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
                own_agents.anthropic_loop(episode.anthropic.with_options(api_key=key), "Hi.", 1)
        with pytest.raises(openai.AuthenticationError):
            ask(episode.openai, "Hi.", extra_headers={"Authorization": openai.omit})
        with pytest.raises(openai.APIStatusError, match="4,194,304 bytes") as refusal:
            ask(episode.openai, "a" * MOST_BODY_BYTES)
        assert refusal.value.status_code == 413
        listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        assert [each.ip for each in listening if each.port == episode.port] == ["127.0.0.1"]
    assert not episode.model.requests


PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
UNANSWERED = {"id": "7", "type": "function", "function": {"name": "add", "arguments": "{}"}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 2}, "n: rankshift cannot honour 2"),
        ({"logprobs": True}, "logprobs"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"web_search_options": {}}, "web_search_options: rankshift cannot honour this field"),
        ({"reasoning_effort": "high"}, "template has no setting reasoning_effort"),
        ({"extra_body": {"chat_template_kwargs": {"tools": []}}}, "no setting tools"),
        ({"messages": [{"role": "user", "content": [PICTURE]}]}, "image_url"),
        ({"messages": [{"role": "assistant", "tool_calls": [UNANSWERED]}]}, "7 is not followed"),
        ({"messages": [{"role": "user", "content": "\N{SNOWMAN}" * 4000}]}, "is too long"),
    ],
)
def test_what_cannot_be_honoured_is_the_sdks_own_error(serve, fields, cause):
    with serve([]) as episode, pytest.raises(openai.BadRequestError, match=cause):
        episode.openai.chat.completions.create(**{"model": "gpt", "messages": HELLO} | fields)


def test_other_refusals_name_their_cause(serve):
    with serve([f"A long answer{END}"], "gemma3", max_tokens=4) as episode:
        with pytest.raises(anthropic.BadRequestError, match="tool_choice"):
            own_agents.anthropic_loop(episode.anthropic, "Hi.", 1, tool_choice={"type": "any"})
        with pytest.raises(anthropic.BadRequestError, match="does not show the model its tools"):
            own_agents.anthropic_loop(episode.anthropic, "Hi.", 1)
        with pytest.raises(openai.NotFoundError, match="Use OpenAI's Chat Completions"):
            episode.openai.responses.create(model="gpt", input="Hi.")
        cut = ask(episode.openai, "Hi.").message.content
        with pytest.raises(openai.BadRequestError, match=r"of rollout\.max_new_tokens") as full:
            ask(episode.openai, "Hi.", cut, "Go on.")
    assert full.value.code == "context_length_exceeded"
    assert not episode.sample().ended


def test_the_templates_switches_one_tool_at_a_time_and_half_a_pair(serve):
    with serve([f"{json_call(1, 2)}\n{json_call(3, 4)}{END}", f"3{END}", END]) as episode:
        settings = {"reasoning_effort": "none", "parallel_tool_calls": False}
        assert own_agents.openai_loop(episode.openai, "Add.", 2, **settings) == "3"
        body = json.dumps({"messages": [{"role": "user", "content": "a\ud83d"}]})
        episode.openai.post("/chat/completions", cast_to=object, content=body.encode())
    first, second, third = [episode.tokenizer.decode(c, False) for c in episode.model.contexts]
    assert first.endswith("<think>\n\n</think>\n\n")
    assert second.removeprefix(first).count("<tool_response>") == 1
    assert "a?" in third
