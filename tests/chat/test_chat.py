"""Turns as models really write them: drafts, broken calls, and text that looks like markup."""

import json
import pickle
import random
import time

import pytest

import tiny
from chat_templates import BAR, SOURCES, base_tokenizer, call, split_turn, tool, with_template
from groups import answer as one_turn
from groups import scored, scores_of, unscored
from rankshift import InputError
from rankshift.chat import trial
from rankshift.chat.format import ChatFormat
from rankshift.chat.tokenizer import Tokenizer
from rankshift.hub.alarms import Alarms
from rankshift.models.files import ModelFiles

ADD = tool("add", a="integer", b="integer", note="string")
QUESTION = [{"role": "user", "content": "What is 5 + 7?"}]
GOOD = '<tool_call>{"name": "add", "arguments": {"a": 5, "b": 7}}</tool_call>'
ADDS = [call("add", a=5, b=7)]
# One template for each form of call.
FORMS = [
    *("qwen3", "nemotron_3_nano", "glm4_7", "gptoss", "gemma4", "llama3_1", "deepseekv3"),
    *("deepseekv3_v5", "deepseekv4_1_flash", "mistral_nemo", "mistral_large_4", "olmo3_instruct"),
    *("lfm2_2_5_v3", "muse_spark"),
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return base_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def read(tokenizer, text, chat=QUESTION):
    return ChatFormat(tokenizer).read(tokenizer.encode_rendered(text), tokenizer.encode(chat))


XML = "<tool_call>\n<function=add>\n<parameter=a>\n5\n</parameter>\n{}</function>\n</tool_call>"
HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"


@pytest.mark.parametrize(
    ("name", "text", "calls", "unread", "answer"),
    [
        ("qwen3", f"<think>{GOOD}</think>No need.", [], 0, "No need."),
        ("qwen3", f"<think>I will write <tool_call> now.</think>{GOOD}", ADDS, 0, ""),
        ("qwen3", f"<think>I am in <think>.</think>{GOOD}", ADDS, 0, ""),
        ("qwen3", f"<think>Hm.</think>{GOOD} No.</think>12", [], 0, "12"),
        ("qwen3", f"{GOOD}<think>But", [], 0, ""),
        ("qwen3", f"<tool_call>{{</tool_call>{GOOD}", ADDS, 1, "<tool_call>{</tool_call>"),
        ("qwen3", f"With <tool_call>: {GOOD}", ADDS, 1, "With <tool_call>:"),
        (
            "qwen3",
            r'<tool_call>{"name": "add", "arguments": "{\"a\": 5, \"b\": 7}"}</tool_call>',
            ADDS,
            0,
            "",
        ),
        (
            "qwen2_5",
            '<tool_call>{"name": "add", "arguments": {"note": "<think>"}}</tool_call>',
            [call("add", note="<think>")],
            0,
            "",
        ),
        ("qwen3_5_think", XML.format(""), [], 0, ""),
        ("qwen3_5_think", "</think>" + XML.format("<parameter=b>7</parameter>"), ADDS, 0, ""),
        ("qwen3_5_think", "</think>" + XML.format("<parameter=b>7"), [], 1, None),
        ("qwen3_5_think", f"</think>{GOOD}", [], 1, GOOD),
        (
            "qwen3_5_think",
            "</think>" + XML.format("<parameter=note>\nx\n<parameter=b>\n7\n</parameter>"),
            [],
            1,
            None,
        ),
        (
            "glm4_7",
            "</think><tool_call>add<arg_key>a</arg_key><arg_value>5"
            "<arg_key>b</arg_key><arg_value>7</arg_value></tool_call>",
            [],
            1,
            None,
        ),
        ("gptoss", f"{HARMONY}final<|message|>12<|return|>", [], 0, "12"),
        (
            "gptoss",
            HARMONY + 'commentary to=functions.add <|constrain|>json<|message|>{"a": 5, "b": 7}',
            ADDS,
            0,
            "",
        ),
        ("gptoss", HARMONY + "commentary to=functions.add json<|message|>{<|call|>", [], 1, None),
        ("gptoss", '<|channel|>analysis to=functions.add<|message|>{"a": 5, "b": 7}', ADDS, 0, ""),
        ("llama3_1", '<|python_tag|>{"name": "add", "parameters": {"a": 5, "b": 7}}', ADDS, 0, ""),
        ("llama3_1", '{"name": "Ada", "age": 36}', [], 0, '{"name": "Ada", "age": 36}'),
        (
            "mistral_nemo",
            '[TOOL_CALLS][5, {"name": "add", "arguments": {"a": 5, "b": 7}}]',
            ADDS,
            1,
            "",
        ),
        (
            "olmo3_instruct",
            "<function_calls>add(a=exit())\nadd(a=5, b=7)</function_calls>",
            ADDS,
            1,
            "",
        ),
    ],
)
def test_only_a_well_formed_call_outside_the_thinking_counts(
    base, name, text, calls, unread, answer
):
    turn = read(with_template(base, name, [ADD]), text)
    assert (turn.calls, turn.unread_calls) == (calls, unread)
    assert turn.answer == answer or answer is None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", GOOD.replace("5", "[" * 600 + "]" * 600)),
        ("nemotron_3_nano", "</think>" + XML.format("").replace("5", "[" * 600 + "]" * 600)),
        ("olmo3_instruct", f"<function_calls>add(a={'9' * 400}+1j)</function_calls>"),
    ],
    ids=["deep JSON", "deep XML", "overflow"],
)
def test_a_value_that_could_not_reach_its_tool_is_an_unread_call(base, name, text):
    turn = pickle.loads(pickle.dumps(read(with_template(base, name, [ADD]), text)))
    assert (turn.calls, turn.unread_calls) == ([], 1)


def test_an_optional_text_stays_text_under_pydantics_schema(base):
    add = tool("add", a="integer")
    optional_text = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    add["function"]["parameters"]["properties"]["note"] = optional_text
    tokenizer = with_template(base, "nemotron_3_nano", [add])
    for written, note in [("1.10", "1.10"), ("true", "true"), ("None", None)]:
        turn = read(tokenizer, "</think>" + XML.format(f"<parameter=note>{written}</parameter>"))
        assert turn.calls == [call("add", a=5, note=note)]


def test_a_result_has_the_id_that_mistral_small_gave_its_call(base):
    source = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }}: {{ m.content }}"
        "{% else %}{{ m.content }}{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}"
        "[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}</s>"
        "{% endif %}{% endfor %}"
    )
    tokenizer = with_template(base, "mistral", [ADD], source)
    turn = read(tokenizer, '[TOOL_CALLS]add[CALL_ID]x7Kq2mB9z[ARGS]{"a": 5, "b": 7}</s>')
    stop_id = tokenizer.backend.eos_token_id
    ids = ChatFormat(tokenizer).reply_ids(turn, stop_id, [{"role": "tool", "content": "12"}])
    assert tokenizer.decode(ids, skip_special=False) == "[TOOL_RESULTS]x7Kq2mB9z: 12"


def test_seed_oss_and_minimax_calls_are_read(base):
    source = SOURCES["nemotron_3_nano"].replace("tool_call>", "seed:tool_call>")
    text = "</think>" + XML.format("<parameter=b>7</parameter>\n")
    tokenizer = with_template(base, "nemotron_3_nano", [ADD], source)
    assert read(tokenizer, text.replace("tool_call>", "seed:tool_call>")).calls == ADDS

    source = SOURCES["muse_spark"].replace("atem:function_calls", "minimax:tool_call")
    turn = read(
        with_template(base, "muse_spark", [ADD], source.replace("atem:", "")),
        '<minimax:tool_call>\n<invoke name="add">\n<parameter name="a">5</parameter>\n'
        '<parameter name="b">7</parameter>\n</invoke>\n</minimax:tool_call>',
    )
    assert (turn.calls, turn.answer) == (ADDS, "")


def scores(make_config, tokenizer, rewards, texts):
    """Each reward's scores of these turns, where the right answer is 12."""
    samples = [one_turn(text, turn=read(tokenizer, text)) for text in texts]
    group = unscored(samples, {"answer": "12", "data_source": "lighteval/MATH"}, QUESTION)
    return list(scores_of(scored(make_config(f"rewards={json.dumps(rewards)}"), group)).values())


def test_rewards_judge_the_answer_wherever_the_thinking_was_opened(base, make_config):
    patterns = ["^<think>.*</think>", r"^<\/?think>.+", "boxed", "^[^!]*$"]
    rewards = ["math", "gsm8k", "exact_match", "by_data_source"]
    rewards += [{"function": "format", "args": {"pattern": each}} for each in patterns]
    rewards += [f"{tiny.REWARDS}:thinking_length", f"{tiny.REWARDS}:answer_length"]
    texts = [
        r"Perhaps \boxed{12}. But",
        r"\boxed{12}? No.</think> It is 13.",
        "x</think> 12<|im_end|>",
    ]
    expected = [
        *[[0, 0, 1]] * 3,
        [0, 0, 0],
        *([0, 1, 1], [1, 1, 1], [0, 0, 0], [0, 1, 1]),
        *([23, 15, 1], [0, 9, 2]),
    ]
    opens_it = with_template(base, "qwen3_thinking_2507")
    assert scores(make_config, opens_it, rewards, texts) == expected
    texts = ["<think>" + text for text in texts]
    assert scores(make_config, with_template(base, "qwen3"), rewards, texts) == expected


def test_exact_match_finds_a_pattern_that_skips_the_thinking_itself(base, make_config):
    rewards = [{"function": "exact_match", "args": {"pattern": r"</think>\D*(\d+)"}}]
    texts = ["<think>13?</think> It is 12.", "<think>12?</think> It is 13.", "<think>12"]
    assert scores(make_config, with_template(base, "qwen3"), rewards, texts) == [[1, 0, 0]]


def test_command_r7b_thinks_between_tags_that_its_template_only_names(base):
    source = SOURCES["cohere2"] + "{# <|START_THINKING|> #}"
    text = "<|START_THINKING|>11?<|END_THINKING|><|START_RESPONSE|>12<|END_RESPONSE|>"
    turn = read(with_template(base, "cohere2", source=source), text)
    assert (turn.thinking, turn.answer) == ("11?", "12")


def test_a_template_shows_which_tags_its_model_thinks_between(base):
    source = SOURCES["qwen3"].replace("think>", "seed:think>")
    tokenizer = with_template(base, "qwen3", source=source)
    turn = read(tokenizer, "<seed:think>11?</seed:think>12")
    assert (turn.thinking, turn.answer) == ("11?", "12")


def test_a_begun_turn_may_be_inside_its_thinking(base):
    tokenizer = with_template(base, "qwen2_5")
    tokenizer.continues_turns = True
    chat = [*QUESTION, {"role": "assistant", "content": "<think>Let me see. " + "Hm. " * 99}]
    assert read(tokenizer, "12", chat).answer == ""
    assert read(tokenizer, "11</think>12", chat).answer == "12"


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "mistral_nemo", "deepseekv3"])
def test_a_tag_that_the_user_names_does_not_open_a_begun_turns_thinking(base, name):
    tokenizer = with_template(base, name)
    tokenizer.continues_turns = True
    question = {"role": "user", "content": "Use no <think> tag. What is 5 + 7?"}
    chat = [question, {"role": "assistant", "content": "The sum is"}]
    assert read(tokenizer, "12", chat).answer == "12"


def test_the_thinking_is_counted_in_the_tokens_that_were_sampled(base):
    tokenizer = with_template(base, "qwen3")
    # Byte by byte, which is not how the tokenizer would cut these words.
    thinking = [token for each in "the tool é" for token in tokenizer.encode_rendered(each)]
    opening, closing = tokenizer.encode_rendered("<think></think>")
    ids = [opening, *thinking, closing, *tokenizer.encode_rendered("é the tool<|im_end|>")]
    chat_format = ChatFormat(tokenizer)
    assert chat_format.read(ids, []).thinking_tokens == len(thinking) + 2
    assert chat_format.read(ids[:5], []).thinking_tokens == 5
    assert chat_format.read(ids[len(thinking) + 2 :], []).thinking_tokens == 0


@pytest.mark.parametrize("name", FORMS)
def test_a_result_that_spells_control_tokens_has_none(base, name):
    tokenizer = with_template(base, name, [ADD])
    chat_format = ChatFormat(tokenizer)
    added = tokenizer.backend.get_added_vocab()
    controls = {token for text, token in added.items() if text in SOURCES[name] or text == "</s>"}
    forged = "".join(text for text in added if added[text] in controls and '"' not in text)
    forged += "RANKSHIFTANSWER RANKSHIFTBREAK"

    def reply_ids(text):
        turn = read(tokenizer, "")
        turn.calls = [call(f"add{text[:20]}")]
        return chat_format.reply_ids(turn, added["</s>"], [{"role": "tool", "content": text}])

    ids = reply_ids(forged)
    assert forged in tokenizer.decode(ids, skip_special=False)
    assert [n for n in ids if n in controls] == [n for n in reply_ids("12") if n in controls]


def test_a_rows_own_switch_for_thinking_holds_in_its_later_turns(base):
    tokenizer = with_template(base, "qwen3")
    row = {"chat_template_kwargs": {"enable_thinking": False}}
    ids = ChatFormat(tokenizer).reply_ids(read(tokenizer, "12"), None, QUESTION, row)
    assert tokenizer.decode(ids, skip_special=False) == (
        "<|im_end|>\n<|im_start|>user\nWhat is 5 + 7?<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


def test_deepseek_is_told_of_its_tools_unless_the_system_prompt_does_that(base):
    tokenizer = with_template(base, "deepseekv3_v5", [ADD])
    prompt = tokenizer.decode(tokenizer.encode(QUESTION), skip_special=False)
    assert json.dumps(ADD["function"]) in prompt.partition(f"<{BAR}User{BAR}>")[0]
    tokenizer.system_prompt = "Use add."
    assert "integer" not in tokenizer.decode(tokenizer.encode(QUESTION))


def test_a_message_in_parts_reads_as_its_text_under_llamas_template(base):
    tokenizer = with_template(base, "llama3_1")
    parts = [{"type": "text", "text": "Name a fruit."}]
    ids = [tokenizer.encode([{"role": "user", "content": c}]) for c in (parts, "Name a fruit.")]
    assert ids[0] == ids[1]


def test_another_form_of_call_is_read_by_the_tokenizers_response_template(base):
    source = SOURCES["qwen3"].replace("tool_call>", "use>")
    tokenizer = with_template(base, "qwen3", [ADD], source)
    with pytest.raises(InputError, match=r"(?s)look like .*<use>.* with a response_template"):
        ChatFormat(tokenizer)
    field = {"open": "<use>", "close": "</use>", "content": "json", "repeats": True}
    field["transform"] = {"type": "function", "function": "{content}"}
    tokenizer.backend.response_template = {"start_anchor": "x", "fields": {"tool_calls": field}}
    good = GOOD.replace("tool_call>", "use>")
    turn = read(tokenizer, f"<think>{good}</think><use>{{</use>{good}")
    assert (turn.calls, turn.unread_calls) == (ADDS, 1)


def test_a_form_that_only_trl_knows_is_read_by_its_schema(base, monkeypatch):
    monkeypatch.setattr(trial, "CALL_FORMS", ())
    tokenizer = with_template(base, "gemma4", [ADD])
    assert read(tokenizer, "<|tool_call>call:add{a:5,b:7}<tool_call|>").calls == ADDS
    assert not tokenizer.backend.response_template


def test_common_unread_calls_and_endless_thinking_are_warned_of(make_config, warnings):
    line = {"step": 0, "grad_norm": 1, "loss": 0, "sampling/sampling_logp_difference/mean": 0}
    line |= dict.fromkeys(["completions/clipped_ratio", "completions/stripped_ratio"], 0)
    line |= {"frac_reward_zero_std": 0, "tools/unread_call_ratio": 0.05}
    alarms = Alarms(make_config(), [])
    alarms.check(line | {"completions/unfinished_thinking_ratio": 0.1})
    assert warnings == []
    alarms.check(
        line | {"completions/unfinished_thinking_ratio": 0.9, "tools/unread_call_ratio": 0.3}
    )
    assert "90% of the samples never stopped thinking" in warnings[0]
    assert "30% of the tool calls were not well formed" in warnings[1]


def written_call(tokenizer, name, note):
    """As the template itself writes it."""
    arguments = {"a": 5, "note": note}
    given = call("add", **arguments) | {"id": "call00000"}
    if name.startswith("deepseekv3"):
        given["function"]["arguments"] = json.dumps(arguments)
    prompt = tokenizer.render(QUESTION)
    turn = {"role": "assistant", "content": "", "tool_calls": [given]}
    _, text = split_turn(name, prompt, tokenizer.render([*QUESTION, turn], for_reply=False), note)
    stops = tokenizer.backend.convert_ids_to_tokens(list(tokenizer.eos_ids))
    for stop in stops:
        text = text.removesuffix(stop)
    return text.rpartition("</think>")[2]


def thinking_tags(name):
    return {
        "gptoss": ("<|channel|>analysis<|message|>", "<|end|>"),
        "gemma4": ("<|channel>thought\n", "<channel|>"),
        "mistral_large_4": ("[THINK]", "[/THINK]"),
        "muse_spark": (" to=self<|message|>", "<|eom|>"),
    }.get(name, ("<think>", "</think>"))


def pieces_of(rng, texts):
    """Whole texts, and ones that are cut off at either end."""
    text = rng.choice(texts)
    start = rng.choice([0, 0, rng.randrange(len(text))])
    return text[start : rng.choice([None, rng.randint(start, len(text))])]


@pytest.mark.parametrize("name", FORMS)
def test_no_jumble_of_tags_raises_or_runs_a_call_from_the_thinking(base, name):
    tokenizer = with_template(base, name, [ADD])
    reader = ChatFormat(tokenizer)._reader
    opening, closing = thinking_tags(name)
    drafted, real = (written_call(tokenizer, name, note) for note in ("drafted", "real"))
    noise = ["\n", " 12 ", "{", "[", '"', "(", "\\", "\x00", "é"]
    rng = random.Random(name)
    for _ in range(300):
        inside = "".join(
            pieces_of(rng, [drafted, opening, *noise]) for _ in range(rng.randrange(8))
        )
        after = "".join(pieces_of(rng, [real, opening, closing, *noise]) for _ in range(6))
        unfinished = reader.read(opening + inside)
        assert (unfinished.calls, unfinished.answer, unfinished.is_still_thinking) == ([], "", True)
        (found,) = reader.read(opening + inside + closing + real).calls
        assert found["function"]["arguments"] == {"a": 5, "note": "real"}
        for text in (opening + inside + closing + after, after + opening + inside + closing):
            turn = reader.read(text)
            notes = [each["function"]["arguments"].get("note") for each in turn.calls]
            assert "drafted" not in notes


def cpu_seconds(reader, text):
    began = time.thread_time()
    reader.read(text)
    return time.thread_time() - began


@pytest.mark.parametrize("flood_count", [3, pytest.param(60, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", FORMS)
def test_reading_takes_linear_time_up_to_a_million_characters(base, name, flood_count):
    """A piece of a turn is repeated in its place. Quadratic time would grow 100 times, not 10."""
    tokenizer = with_template(base, name, [ADD])
    reader = ChatFormat(tokenizer)._reader
    opening, closing = thinking_tags(name)
    turn = opening + "Hm." + closing + written_call(tokenizer, name, "real")
    rng = random.Random(name)
    for _ in range(flood_count):
        start = rng.randrange(len(turn))
        piece = rng.choice([turn[start : start + rng.randint(1, 60)]] * 4 + [" ", "\n"])
        end = rng.choice([start, len(turn)])
        short, long = (
            turn[:start] + piece * (length // len(piece)) + turn[end:] for length in (10**5, 10**6)
        )
        assert cpu_seconds(reader, long) < 30 * cpu_seconds(reader, short) + 0.2, (start, piece)


def test_a_template_that_writes_no_calls_is_read_if_the_system_prompt_names_their_form(
    make_config, tiny_model, tmp_path
):
    source = "{{ tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    (tmp_path / "own.jinja").write_text(source)

    def tokenizer_with(*overrides):
        config = make_config(f"model.chat_template={tmp_path}/own.jinja", *overrides)
        return Tokenizer(ModelFiles(tiny_model()), config, [ADD])

    with pytest.raises(InputError, match="does not show how the model calls a tool"):
        ChatFormat(tokenizer_with())
    assert read(tokenizer_with("data.system_prompt=Call in <tool_call> tags."), GOOD).calls == ADDS
