"""Every chat template that TRL ships: what it renders is read back, or it is refused."""

import json
import re

import jinja2.compiler
import pytest

from chat_templates import SOURCES, base_tokenizer, call, split_turn, stops_of, tool, with_template
from rankshift import InputError
from rankshift.chat.format import ChatFormat

TOOLS = [
    tool("write_file", lines="array", overwrite="boolean", path="string", text="string"),
    tool("wait", code="string", seconds="number"),
]
CALLS = [
    call("write_file", lines=[1, "two"], overwrite=False, path="a b.py", text="    x < é, y) end1"),
    call("wait", code="007 end2", seconds=1.5),
]
THOUGHT = 'Perhaps <tool_call>{"name": "wait", "arguments": {}}</tool_call>, or 12.'
SAID = "It is 13."
QUESTION = {"role": "user", "content": "What is it?"}

NO_TOOLS = "does not show the model its tools"
NO_CALLS = "does not show how the model calls a tool"
# The reasons are the templates' own: each can be seen in its source.
REFUSED = {
    "cohere.*|gemma3?(_training)?|idefics.*|llava.*|smolvlm.*|tinyllama.*|phi.*": NO_TOOLS,
    "llama3(_training)?|llama3_1_v2.*|mistral(_v\\d)?(_training)?|olmo3_think.*": NO_TOOLS,
    "qwen2(_base|_5_vl)?(_training)?|smollm2.*": NO_TOOLS,
    "lfm2(_v3)?(_training)?": NO_CALLS,
    # These write calls only for a content of None, which transformers does not pass on.
    "deepseek_r1_distill(_v2)?|deepseekv3_v3": NO_TOOLS,
    # TRL's reader for MiniCPM 5 takes the string "42" for a number.
    "inkling.*|minicpm5.*": "cannot read this model's tool calls",
}
# These take a message's content only as a list of parts.
ONLY_PARTS = "idefics.*|llava.*|smolvlm(_training)?"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return base_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(autouse=True)
def compiles_quickly(monkeypatch):
    """Jinja's folding of constants changes no text, and takes longer than all the rendering."""
    monkeypatch.setattr(jinja2.compiler, "Optimizer", lambda environment: None)


class Template:
    """A template as transformers applies it. Nothing of rankshift's is used here."""

    def __init__(self, name, tokenizer, thinks):
        self.name = name
        self.backend = tokenizer.backend
        self.settings = {"tools": tokenizer.tools or None} | switches(thinks)
        self.thinks = thinks
        self._texts = {}
        self._ids = {}

    def render(self, chat, for_reply=False):
        key = (repr(chat), for_reply)
        if key not in self._texts:
            self._texts[key] = self.backend.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=for_reply, **self.settings
            )
        return self._texts[key]

    def encode(self, text):
        if text not in self._ids:
            self._ids[text] = self.backend.encode(text, add_special_tokens=False)
        return list(self._ids[text])

    def message(self, calls):
        message = {"role": "assistant", "content": "" if calls else SAID}
        if self.thinks:
            message |= dict.fromkeys(["reasoning_content", "reasoning", "thinking"], THOUGHT)
        if calls:
            message["tool_calls"] = [self.call(n, each) for n, each in enumerate(calls)]
        if calls and re.match("deepseek(v3_v3|_r1)", self.name):
            message["content"] = None
        return message

    def call(self, number, given):
        function = dict(given["function"])
        if re.match("deepseek(v3|_r1)", self.name):
            function["arguments"] = json.dumps(function["arguments"])
        return {"id": f"call0000{number}", "type": "function", "function": function}

    def turn(self, chat, calls):
        """The context, and the text of the next turn as a model would sample it."""
        prompt = self.render(chat, for_reply=True)
        whole = self.render([*chat, self.message(calls)])
        last_words = f"end{len(calls)}" if calls else SAID
        context, text = split_turn(self.name, prompt, whole, last_words)
        if context != prompt and len(chat) > 1:
            _, text = self.turn([QUESTION], calls)
        if prompt.rstrip().endswith("<think>") and "</think>" not in text:
            # The template opens the thinking of a new turn, and shows none in a past one.
            return prompt, THOUGHT * self.thinks + "</think>" + text
        return context, text

    @property
    def most_calls(self):
        return 1 if re.match("llama3|gptoss", self.name) else 2


def switches(thinks):
    return {"enable_thinking": thinks, "thinking": thinks}


def reason_for(name):
    return next((why for names, why in REFUSED.items() if re.fullmatch(names, name)), None)


def check_reading(template, chat_format, calls):
    context, text = template.turn([QUESTION], calls)
    turn = chat_format.read(template.encode(text), template.encode(context))
    assert turn.thinking == (THOUGHT if THOUGHT in text else ""), text
    assert turn.answer.strip() == ("" if calls else SAID), text
    assert [each["function"] for each in turn.calls] == [each["function"] for each in calls], text
    assert not turn.unread_calls


def check_opened_thinking(template, chat_format):
    """Where the prompt opens the thinking, a turn that never closes it has no answer."""
    prompt = template.render([QUESTION], for_reply=True)
    if prompt.rstrip().endswith("<think>"):
        turn = chat_format.read(template.encode(THOUGHT), template.encode(prompt))
        assert turn.message == {"role": "assistant", "content": "", "reasoning_content": THOUGHT}


def check_conversation(template, chat_format, calls):
    """Two turns, with what answers each, are the context of a third."""
    chat = [QUESTION]
    for own_calls in (calls, []):
        prompt = template.render(chat, for_reply=True)
        ids = template.encode(prompt)
        _, text = template.turn(chat, own_calls)
        results = [
            {"role": "tool", "name": each["function"]["name"], "content": f"\nresult {number}"}
            for number, each in enumerate(own_calls)
        ]
        replies = results or [{"role": "user", "content": "Go on."}]
        sampled = template.encode(text)
        if not text.endswith((*stops_of(template.name), "</s>")):
            # GLM's turn ends with the token that begins the reply.
            sampled += template.encode(stops_of(template.name)[-bool(own_calls)])
        turn = chat_format.read(sampled, ids)
        added = chat_format.reply_ids(turn, sampled[-1], replies)

        with_ids = [each | {"tool_call_id": f"call0000{n}"} for n, each in enumerate(results)]
        chat = [*chat, template.message(own_calls), *(with_ids or replies)]
        whole = template.render(chat, for_reply=True)
        if whole.startswith(prompt + text):
            assert ids + sampled + added == template.encode(whole)
            continue
        # The template has changed its own text. Ours is still all that follows the turn's end.
        assert template.encode(whole)[-len(added) :] == added
        before = whole.removesuffix(template.backend.decode(added))
        assert before.endswith((*stops_of(template.name), "</s>", "<|end|>")), whole
        assert before.rindex("end1" if own_calls else SAID) > before.rfind("result 0")


@pytest.mark.parametrize("name", SOURCES)
def test_a_template_is_read_rightly_or_refused(base, name):
    reason = reason_for(name)
    if reason:
        with pytest.raises(InputError, match=reason):
            ChatFormat(with_template(base, name, TOOLS)).check()
    if re.fullmatch(ONLY_PARTS, name):
        with pytest.raises(InputError, match=r"does not show the model's turns|refuses it"):
            ChatFormat(with_template(base, name)).check()
        return
    for thinks in (False, True):
        tokenizer = with_template(base, name, [] if reason else TOOLS, **switches(thinks))
        chat_format = ChatFormat(tokenizer)
        chat_format.check()
        template = Template(name, tokenizer, thinks)
        most_calls = 0 if reason or name.startswith("smollm3") else template.most_calls
        for count in range(most_calls + 1):
            check_reading(template, chat_format, CALLS[:count])
        check_opened_thinking(template, chat_format)
        check_conversation(template, chat_format, CALLS[:most_calls])
