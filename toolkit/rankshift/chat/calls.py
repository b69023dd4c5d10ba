"""The forms in which models write tool calls.

No form is chosen by a model's name: chat/format.py takes the first one that reads back what the
chat template has rendered. A new form is one more entry in `CALL_FORMS`.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import regex

from rankshift.chat.arguments import TaggedArguments, read_gemma, read_python_calls

CallReader = Callable[[regex.Match[str], str, regex.Match[str]], Iterable[Any]]
"""Gets a call's opening, body and closing. It gives `{"name": ..., "arguments": ...}` for each."""


class CallForm(NamedTuple):
    """How one family of models marks a call, and how to read what stands between the marks."""

    opening: str
    """A pattern. It matches the first tag alone too, so that a call that goes wrong is counted."""
    closing: str
    read: CallReader
    markup: str = ""
    """A pattern for what stands around all of a turn's calls."""
    stop: str = ""
    """The token with which the model asks for its results, where that is not its usual stop."""


def _named(read_arguments: Callable[[str], Any]) -> CallReader:
    """Make the reader of a form with the tool's name in its opening, and arguments as its body."""

    def read(opening: regex.Match[str], body: str, closing: regex.Match[str]) -> list[Any]:
        call = {
            "name": opening["name"],
            "arguments": read_arguments(body),
            "id": opening.groupdict().get("id"),
        }
        return [call]

    return read


def _json_calls(opening: regex.Match[str], body: str, closing: regex.Match[str]) -> list[Any]:
    found = json.loads(body)
    return found if isinstance(found, list) else [found]


def _python_calls(opening: regex.Match[str], body: str, closing: regex.Match[str]) -> list[Any]:
    return list(read_python_calls(body))


_NAME = r"(?P<name>[^\s<>\[\]{}\"]{1,128}+)"
_KEY = r"(?P<key>[^<>\"\n]{1,128}+)"
_END = r"\Z"

HERMES = CallForm("<tool_call>", "</tool_call>", _json_calls)

_LLAMA_OPENING = (
    r'(?:<\|python_tag\|>)?\{\s*+(?:"type":\s*+"function",\s*+)?'
    rf'"name":\s*+"{_NAME}",\s*+"(?:parameters|arguments)":'
)
# gpt-oss names the tool before the channel or after it.
_RECIPIENT = rf"to=(?:functions\.)?{_NAME}\s?"
_CHANNEL = r"<\|channel\|>\w{1,20}+\s?"
_HARMONY_OPENING = (
    rf"(?:{_RECIPIENT}{_CHANNEL}|{_CHANNEL}{_RECIPIENT})"
    r"(?:<\|constrain\|>\s?)?\w{0,20}+<\|message\|>"
)
# DeepSeek's tokens are spelled with a full-width bar.
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_DEEPSEEK = f"<{_BAR}tool▁"
_DSML = f"{_BAR}DSML{_BAR}"


def _dsml(space: str) -> CallForm:
    tag = _DSML + space
    parameter = rf'<{tag}parameter name="{_KEY}" string="(?:(?P<is_text>true)|false)">'
    return CallForm(
        rf'<{tag}invoke(?: name="{_NAME}">)?',
        f"</{tag}invoke>",
        _named(TaggedArguments(parameter, f"</{tag}parameter>")),
        markup=rf"</?{tag}\w{{0,20}}calls>",
    )


def _function_tags(outer: str) -> CallForm:
    return CallForm(
        rf"<{outer}>(?:\s*+<function={_NAME}>)?",
        rf"</function>\s*+</{outer}>",
        _named(TaggedArguments(f"<parameter={_KEY}>", "</parameter>", padding="\n")),
    )


def _invoke_tags(prefix: str, outer: str) -> CallForm:
    return CallForm(
        rf'<{prefix}invoke(?: name="{_NAME}">)?',
        f"</{prefix}invoke>",
        _named(TaggedArguments(f'<{prefix}parameter name="{_KEY}">', f"</{prefix}parameter>")),
        markup=f"</?{outer}>",
    )


CALL_FORMS = (
    # Qwen 2.5 and 3
    HERMES,
    # Qwen 3.5, Qwen3-Coder and Nemotron 3
    _function_tags("tool_call"),
    # Seed-OSS
    _function_tags("seed:tool_call"),
    # GLM
    CallForm(
        rf"<tool_call>{_NAME}?",
        "</tool_call>",
        _named(TaggedArguments(rf"<arg_key>{_KEY}</arg_key>\s*+<arg_value>", "</arg_value>")),
        stop="<|observation|>",
    ),
    # gpt-oss
    CallForm(
        _HARMONY_OPENING,
        rf"<\|call\|>|<\|end\|>|{_END}",
        _named(json.loads),
        stop="<|call|>",
    ),
    # Gemma 4
    CallForm(
        rf"<\|tool_call>(?:call:{_NAME})?",
        r"<tool_call\|>",
        _named(read_gemma),
        stop="<|tool_response>",
    ),
    # Llama 3.1 to 3.3
    CallForm(_LLAMA_OPENING, rf"\}}[\s;]*+(?={_END}|{_LLAMA_OPENING})", _named(json.loads)),
    # DeepSeek V3 and R1, and V3.1 without the fence
    CallForm(
        rf"{_DEEPSEEK}call▁begin{_BAR}>(?:function{_DEEPSEEK}sep{_BAR}>{_NAME}\n```json"
        rf"|{_NAME}{_DEEPSEEK}sep{_BAR}>)?",
        f"(?:```)?{_DEEPSEEK}call▁end{_BAR}>",
        _named(json.loads),
        markup=f"{_DEEPSEEK}calls▁(?:begin|end){_BAR}>",
    ),
    # DeepSeek V3.2 and V4
    _dsml(""),
    _dsml(" "),
    # Mistral, before and since Small 3.2
    CallForm(r"\[TOOL_CALLS\]", rf"(?=\[TOOL_CALLS\])|{_END}", _json_calls),
    CallForm(
        rf"\[TOOL_CALLS\](?:{_NAME}(?:\[CALL_ID\](?P<id>\w{{0,40}}+))?\[ARGS\])?",
        rf"(?=\[TOOL_CALLS\])|{_END}",
        _named(json.loads),
    ),
    # OLMo 3
    CallForm("<function_calls>", "</function_calls>", _python_calls),
    # LFM2
    CallForm(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _python_calls),
    # Muse
    _invoke_tags("atem:", "atem:function_calls"),
    # MiniMax M2
    _invoke_tags("", "minimax:tool_call"),
)
