"""Finds a template's format by rendering made-up turns with it, and reading them back."""

import re
from collections.abc import Collection, Sequence
from itertools import chain
from typing import NamedTuple

from rankshift.chat import examples
from rankshift.chat.calls import CALL_FORMS, HERMES, CallForm
from rankshift.chat.examples import ANSWER, CALL, QUESTION, TAG, USER_TURN, CallStyle
from rankshift.chat.reader import Reader
from rankshift.chat.response_templates import published_call_forms
from rankshift.chat.thinking import ThinkingTags
from rankshift.chat.tokenizer import Tokenizer
from rankshift.errors import InputError
from rankshift.samples.task import Message

REMEDY = "Use a model that is trained for tools, or set model.chat_template."


class Calling(NamedTuple):
    """How a model calls its tools."""

    form: CallForm
    style: CallStyle | None = None
    """None if its template does not write calls itself."""
    writes_several: bool = False


def rendered(tokenizer: Tokenizer, *turns: Message) -> str:
    """Render these turns after a user's question, and return what follows the question.

    The result is empty if the template refuses that chat.
    """
    tools = [examples.TOOL] if tokenizer.tools else None
    try:
        text = tokenizer.render([USER_TURN, *turns], for_reply=False, tools=tools)
    except InputError:
        return ""
    return text.partition(QUESTION)[2]


def before_stop(text: str, stops: Collection[str], turn_end: str) -> str:
    """Cut a text off at its first stop.

    A base model has none of its template's stops, so the tag that ends a turn counts too.
    """
    for tags in (stops, [turn_end]):
        ends = [text.index(tag) for tag in tags if tag and tag in text]
        if ends:
            return text[: min(ends)]
    return text


def find_turn_end(tokenizer: Tokenizer) -> str:
    """Find the tag that ends the user's turns and the model's alike, if there is one."""
    text = rendered(tokenizer, examples.PLAIN_TURN, USER_TURN)
    after_question = re.match(TAG, text)
    if after_question and ANSWER + after_question[0] in text:
        return after_question[0]
    return ""


def find_tags_between_turns(tokenizer: Tokenizer, thinking: Sequence[ThinkingTags]) -> set[str]:
    """Find the tags from the end of a user's message to the start of the model's."""
    between = rendered(tokenizer, examples.PLAIN_TURN).partition(ANSWER)[0]
    return set(re.findall(TAG, between)) - {tags.opening for tags in thinking}


def find_calling(
    tokenizer: Tokenizer, thinking: Sequence[ThinkingTags], stops: Collection[str]
) -> Calling:
    """Find the form that reads the template's calls back, or refuse the template.

    `stops` are the tokens that end the model's turn.
    """
    for style in examples.CALL_STYLES:
        one = rendered(tokenizer, style.turn([CALL]))
        if ANSWER in one:
            break
    else:
        return Calling(_form_without_an_example(tokenizer))
    two = rendered(tokenizer, style.turn([CALL, CALL]))
    writes_several = two.count(ANSWER) == 2
    turn_end = find_turn_end(tokenizer)
    texts = [one, two] if writes_several else [one]

    def reads_back(form: CallForm, text: str) -> bool:
        head, mark, tail = text.rpartition(ANSWER)
        turn_text = head + mark + before_stop(tail, [*stops, form.stop], turn_end)
        turn = Reader(thinking, form, [examples.TOOL]).read(turn_text)
        found = [call["function"] for call in turn.calls]
        return found == [CALL["function"]] * text.count(ANSWER) and not turn.unread_calls

    published = published_call_forms(tokenizer.backend, [examples.TOOL, *tokenizer.tools])
    for form in chain(CALL_FORMS, published):
        if all(reads_back(form, text) for text in texts):
            return Calling(form, style, writes_several)
    raise InputError(
        f"rankshift cannot read this model's tool calls, which look like {one[-200:]!r}. Save its "
        "tokenizer with a response_template, which tells transformers how to read them."
    )


def _form_without_an_example(tokenizer: Tokenizer) -> CallForm:
    """Find the form of a template that writes no call itself.

    Such templates leave calls to the model's text, and only say in the prompt how they look.
    """
    if not tokenizer.shows_tools:
        raise InputError(f"the chat template does not show the model its tools. {REMEDY}")
    if "<tool_call>" in tokenizer.render(tokenizer.as_chat(QUESTION)):
        return HERMES
    for form in published_call_forms(tokenizer.backend, tokenizer.tools):
        return form
    raise InputError(f"the chat template does not show how the model calls a tool. {REMEDY}")
