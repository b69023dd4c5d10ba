"""Which tokens of a supervised row are trained, and which rows are refused. No rank starts here."""

import json
import re

import pytest

import rankshift
from chat_templates import SOURCES, base_tokenizer, call, stops_of, tool, with_template
from rankshift import InputError
from rankshift.chat.demonstrations import Demonstrations
from rankshift.preflight.inputs import check_inputs
from rankshift.preflight.settings import check_settings
from rankshift.preflight.supervised import as_job

TOOLS = {"tools": [tool("add", a="integer", b="integer")]}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, thought=None, **more):
    keys = ("reasoning_content", "reasoning", "thinking") if thought else ()
    return {"role": "assistant", "content": text, **dict.fromkeys(keys, thought), **more}


# All that the model is given has the word "given", and all that it says has "own".
CALL = call("add", a=171, b=272) | {"id": "call00000"}
RESULT = {"role": "tool", "name": "add", "tool_call_id": "call00000", "content": "given3"}
SYSTEM = {"role": "system", "content": "given0"}
CHATS = {
    "plain": [SYSTEM, user("given1"), assistant("own1"), user("given2"), assistant("own2")],
    "thinking": [
        *(user("given1"), assistant("own1", "own3")),
        *(user("given2"), assistant("own2", "own4")),
    ],
    "calls": [user("given1"), assistant("", "own3", tool_calls=[CALL]), RESULT, assistant("own1")],
}
# These take a message only as a list of parts.
OF_PARTS = r"idefics|llava|smolvlm"
PUBLISHED = [name for name in SOURCES if not re.match(OF_PARTS, name)]
MARKED = [name for name in PUBLISHED if "endgeneration" in SOURCES[name]]
UNMARKED = [name for name in PUBLISHED if name not in MARKED]


def one_of_each_family(names):
    """The others take too long for every run of the suite."""
    families = {re.match(r"[a-z]+\d?", name)[0]: name for name in reversed(names)}
    usual = {*families.values(), "mistral_nemo", "qwen3_5_think", "llama3_1_v2"}
    return [pytest.param(name, marks=() if name in usual else pytest.mark.long) for name in names]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return base_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def as_published(tokenizer, chat, **settings):
    """What transformers makes of a chat, or None if the template refuses it."""
    try:
        return tokenizer.backend.apply_chat_template(chat, **settings)
    except Exception:
        return None


def stretches_of(tokenizer, chat, row=None):
    """For each sequence, its stretches of ids as text, each with whether it is trained."""
    contexts = Demonstrations(tokenizer).render(chat, None, row or {})
    return [
        [(own, tokenizer.decode(ids, False)) for own, ids in each.encode(tokenizer).stretches()]
        for each in contexts
    ]


@pytest.mark.parametrize("name", one_of_each_family(UNMARKED))
def test_each_turn_is_trained_once_with_its_end_and_nothing_else_is(base, name):
    tokenizer = with_template(base, name)
    tried = 0
    for kind, chat in CHATS.items():
        row = TOOLS if kind == "calls" else {}
        turns = [at for at, message in enumerate(chat) if message["role"] == "assistant"]
        shown = [as_published(tokenizer, chat[: at + 1], tokenize=False, **row) for at in turns]
        if None in shown:
            continue
        tried += 1
        sequences = stretches_of(tokenizer, chat, row)
        said = [text for sequence in sequences for own, text in sequence if own]
        assert len(said) == len(turns)
        seen = []
        for text, whole in zip(said, shown, strict=True):
            new = [word for word in re.findall(r"own\d|171", whole) if word not in seen]
            seen += new
            assert re.findall(r"own\d|171|given\d", text) == new
            assert text.rstrip().endswith((*stops_of(name), "</s>"))
        asking = as_published(tokenizer, chat[:-1], tokenize=False, **row)
        context = "".join(text for _, text in sequences[-1][:-1])
        assert re.findall(r"given\d", context) == re.findall(r"given\d", asking)
    assert tried


@pytest.mark.parametrize("name", one_of_each_family(MARKED))
def test_a_marked_template_gives_the_mask_of_transformers(base, name):
    tokenizer = with_template(base, name)
    rows = Demonstrations(tokenizer)
    tried = 0
    for chat in CHATS.values():
        theirs = as_published(tokenizer, chat, return_assistant_tokens_mask=True, **TOOLS)
        # DeepSeek's show a call only where the content is None, which rankshift knows.
        if theirs and not (name.startswith("deepseek") and RESULT in chat):
            tried += 1
            (context,) = rows.render(chat, None, TOOLS)
            ours = context.encode(tokenizer)
            assert ours.ids.tolist() == theirs["input_ids"][: len(ours)]
            assert ours.trained.tolist() == theirs["assistant_masks"][: len(ours)]
            assert not any(theirs["assistant_masks"][len(ours) :])
    assert tried


def test_a_turn_whose_thinking_is_dropped_later_has_a_sequence_of_its_own(base):
    tokenizer = with_template(base, "qwen3")
    asks = "<|im_start|>user\ngiven{}<|im_end|>\n<|im_start|>assistant\n".format
    thinks = "<think>\nown{}\n</think>\n\nown{}<|im_end|>\n".format
    assert stretches_of(tokenizer, CHATS["thinking"]) == [
        [(False, asks(1)), (True, thinks(3, 1))],
        [(False, f"{asks(1)}own1<|im_end|>\n{asks(2)}"), (True, thinks(4, 2))],
    ]
    assert len(stretches_of(tokenizer, CHATS["plain"])) == 1
    assert len(stretches_of(tokenizer, CHATS["calls"], TOOLS)) == 1


def test_the_end_of_a_turn_is_trained_where_the_marks_leave_it_out(base):
    source = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}<|im_end|>:{% endfor %}"
    )
    tokenizer = with_template(base, "qwen3", source=source)
    expected = [(False, "given<|im_end|>:"), (True, "own<|im_end|>")]
    assert stretches_of(tokenizer, [user("given"), assistant("own")]) == [expected]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "deepseekv3"])
def test_arguments_as_json_text_and_as_a_mapping_are_trained_alike(base, name):
    tokenizer = with_template(base, name)
    as_text = CALL | {"function": {"name": "add", "arguments": '{"a":171,"b":272}'}}
    found = [
        stretches_of(tokenizer, [user("given"), assistant(None, tool_calls=[each])], TOOLS)
        for each in (CALL, as_text)
    ]
    assert found[0] == found[1]
    assert "171" in found[0][0][1][1]
    assert "\\" not in found[0][0][1][1]


@pytest.fixture
def check(tiny_model, tmp_path):
    def check(rows, *overrides):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        values = {"output": tmp_path / "run", "steps": 1, "train": {"loss": "sft"}}
        values |= {"model": {"name": tiny_model("tools")}, "data": {"path": path}}
        config = rankshift.load_config(values, overrides)
        check_settings(config, None)
        return config, check_inputs(config)

    return check


GOOD = {"prompt": "x", "completion": "y"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        # The tokenizer has a token for each byte, and BOS and EOS come on top.
        (GOOD | {"completion": "y" * 510}, "the row has 513 tokens, and the model takes 512"),
        (GOOD | {"completion": ""}, "the completion is empty"),
        (GOOD | {"completion": 4}, '"completion" must hold text, or messages'),
        ({"prompt": "x", "answer": "y"}, 'no column "completion"'),
        ({"messages": "[]"}, '"messages" must hold a list of messages'),
        ({"messages": [user("x")]}, "the assistant says nothing"),
        ({"messages": [user("x"), assistant("", tool_calls=["add"])]}, 'each of "tool_calls"'),
    ],
)
def test_a_bad_row_is_refused_by_its_line(check, row, message):
    with pytest.raises(InputError, match=re.escape(f"rows.jsonl, line 2: {message}")):
        check([GOOD, row])


def test_long_rows_may_be_left_out_and_the_longest_of_the_others_sizes_the_job(check, warnings):
    rows = [{"q": "x", "a": "y" * length} for length in (5, 98, 97, 30, 300)]
    columns = "data={prompt_column: q, completion_column: a}"
    config, inputs = check(rows, columns, "data={max_prompt_tokens: 100, drop_unfit: true}")
    (data,) = inputs.data.values()
    assert [data[at].number for at in range(len(data))] == [0, 2, 3]
    assert warnings[0].startswith("dropped 2 rows")
    planned = as_job(config, inputs)
    assert planned.data.max_prompt_tokens + planned.rollout.max_new_tokens == 100


def test_what_a_template_leaves_out_is_told(base):
    def doubt(name, *turns, **more):
        rows = Demonstrations(with_template(base, name, **more))
        chat = [user("given"), *turns]
        return rows.doubt(chat, rows.render(chat, None, {}))

    assert doubt("qwen3", assistant("<think>own1</think>own2")) is None
    assert "thinking" in doubt("deepseek_r1_distill", assistant("<think>own1</think>own2"))
    assert "thinking" in doubt("qwen2_5", assistant("own1", "own2"))
    endless = "{% for m in messages %}{{ m.content }}{% endfor %}"
    assert "does not end with a token" in doubt("qwen3", assistant("own"), source=endless)
    with pytest.raises(InputError, match="leaves out the assistant's tool call"):
        doubt("smollm2", assistant("", tool_calls=[CALL]))


@pytest.mark.parametrize(
    "override",
    [
        *("rewards=gsm8k", "rollout.max_new_tokens=9", "rollout.engine=vllm", "train.kl_coef=0.1"),
        *("tools.functions=a:b", "ranks.policy=colocated", "eval={path: a.csv, temperature: 0}"),
    ],
)
def test_a_key_of_rl_is_refused_unless_an_override_has_just_ended_rl(check, override):
    with pytest.raises(InputError, match=r"has no effect under train\.loss=sft"):
        check([GOOD], override)
    values = {"output": "/run", "steps": 1, "model": {"name": "a/b"}, "data": {"path": "/a.csv"}}
    of_rl = rankshift.load_config(values, [override])
    check_settings(rankshift.load_config(of_rl, ["train.loss=sft"]), None)
