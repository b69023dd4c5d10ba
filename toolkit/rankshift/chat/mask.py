"""Finds the assistant's tokens in a finished chat, by what the model's own template makes of it.

A template that marks them with `{% generation %}` is taken at its word. In any other, a turn is
what the template adds for that message to the prompt which asks for it.
"""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rankshift.chat import examples, trial
from rankshift.chat.examples import ANSWER, PLAIN_TURN, RESULT, USER_TURN
from rankshift.chat.thinking import find_thinking_tags
from rankshift.chat.tokenizer import Tokenizer
from rankshift.errors import InputError
from rankshift.samples.sequence import TRAINED, TokenSequence
from rankshift.samples.task import Message

_GENERATION = re.compile(r"(\{%[-+]?)\s*(?:end)?generation\s*([-+]?%\})")
# A marked template is made to print this word where each of its marks stands.
_MARK = "RANKSHIFTMARK"


@dataclass
class MaskedText:
    """One context as text: stretches that the model is given, and stretches that it is to say."""

    stretches: list[tuple[bool, str]] = field(default_factory=list)
    """Each with whether it is trained."""
    adds_special: bool = False
    """Whether the tokenizer has yet to add its own special tokens, which a template writes."""

    @property
    def text(self) -> str:
        return "".join(text for _, text in self.stretches)

    @property
    def said(self) -> list[str]:
        return [text for is_trained, text in self.stretches if is_trained and text]

    def encode(self, tokenizer: Tokenizer) -> TokenSequence:
        """Tokenize it in one piece. A token is trained if any part of it is."""
        encoded = tokenizer.backend(
            self.text,
            add_special_tokens=self.adds_special,
            return_offsets_mapping=True,
            verbose=False,
        )
        tokenizer.check_embeddings(encoded["input_ids"])
        sequence = TokenSequence.given(encoded["input_ids"])
        starts, stops = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        trained = sequence.tokens[TRAINED]
        stop = 0
        for is_trained, text in self.stretches:
            start = stop
            stop += len(text)
            if is_trained and text:
                # Some tokenizers give a token of spaces no width, and place it at its end.
                trained |= (stops > start) & ((starts < stop) | (stops == stop))
        # Nothing predicts the first token, and those after the last trained one have no effect.
        trained[:1] = False
        return sequence[: np.flatnonzero(trained).max(initial=-1) + 1]


class ChatMask:
    """Renders finished chats. Safe to call from several threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.backend.get_added_vocab()
        self.stops = [text for text, token in added.items() if token in tokenizer.eos_ids]
        """The tokens at which the model stops, as text."""
        template = str(tokenizer.backend.chat_template)
        self._has_marks = bool(_GENERATION.search(template))
        example = trial.rendered(tokenizer, examples.THINKING_TURN)
        self.thinking = find_thinking_tags(template, example)[0]
        opening = re.escape(self.thinking.opening)
        closing = re.escape(self.thinking.closing)
        # The look-behind keeps a long run of white space from taking quadratic time.
        self._thinking_tags = re.compile(rf"{opening}\s*|(?:(?<!\s)\s+)?{closing}\s*")
        self._closing = self._find_closing()
        self._call_style = self._find_call_style()

    def of(self, prompt: list[Message], turns: list[Message], **settings: Any) -> list[MaskedText]:
        """Render a chat, in which the assistant's messages among `turns` are trained.

        That takes more than one context where the template rewrites an earlier turn, as it does
        when it drops that turn's thinking. `settings` go to the template.
        """
        chat = list(map(self._for_template, [*prompt, *turns]))
        if self._has_marks and not prompt:
            return [self._by_marks(chat, settings)]
        contexts: list[MaskedText] = []
        # No one has asked for a greeting with which the assistant opens a chat.
        for at in range(max(1, len(prompt)), len(chat)):
            if chat[at]["role"] != "assistant":
                continue
            before, turn = self._split_last(chat[: at + 1], settings)
            between = self._going_on(contexts[-1].text, before) if contexts else None
            if between is None:
                contexts.append(MaskedText())
                between = before
            contexts[-1].stretches += [(False, between), (True, turn)]
        if contexts and self._closing in self.stops:
            contexts[-1].stretches[-1] = (True, turn + self._closing)
        return contexts

    def _by_marks(self, chat: list[Message], settings: dict[str, Any]) -> MaskedText:
        source = self._tokenizer.backend.get_chat_template(tools=settings.get("tools"))
        printing = _GENERATION.sub(rf"\1 if true %}}{_MARK}{{% endif \2", source)
        text = self._tokenizer.render(chat, for_reply=False, **settings, chat_template=printing)
        parts = text.split(_MARK)
        for at in range(1, len(parts) - 1, 2):
            # A model that is not trained on the end of its turn never learns to stop.
            stop = self._missing_stop(parts[at], parts[at + 1])
            parts[at] += stop
            parts[at + 1] = parts[at + 1].removeprefix(stop)
        return MaskedText([(at % 2 == 1, part) for at, part in enumerate(parts)])

    def _split_last(self, chat: list[Message], settings: dict[str, Any]) -> tuple[str, str]:
        """Render a chat that ends with the assistant, as the text before its turn and that turn."""
        render = self._tokenizer.render
        asking = render(chat[:-1], for_reply=True, **settings)
        whole = render(chat, for_reply=False, **settings).removesuffix(self._closing)
        before = _shared_start(asking, whole)
        if before != asking and len(chat) > 2:
            asked = _shared_start(asking, render(chat[:-1], for_reply=False, **settings))
            # The answer has changed the messages before it, as by dropping Mistral's system prompt.
            if len(before) < len(asked):
                made_up, turn = self._split_last([USER_TURN, chat[-1]], settings)
                unused = render([USER_TURN], for_reply=True, **settings).removeprefix(made_up)
                return asking.removesuffix(unused), turn
        turn = whole[len(before) :]
        if not self.ends(turn):
            # In GLM's format a turn is ended by the tag with which the next message begins.
            with suppress(InputError):
                turn += self._missing_stop(turn, self._after(chat[-1], settings))
        return before, turn

    def _after(self, turn: Message, settings: dict[str, Any]) -> str:
        """Return the text that follows such a turn in a made-up chat."""
        chat = [USER_TURN, PLAIN_TURN]
        reply = USER_TURN
        if "tool_calls" in turn:
            chat = [USER_TURN, self._call_style.turn([examples.CALL])]
            reply = {"role": "tool", "tool_call_id": examples.call_id(0), "content": RESULT}
        alone = self._tokenizer.render(chat, for_reply=False, **settings)
        answered = self._tokenizer.render([*chat, reply], for_reply=False, **settings)
        return self._going_on(alone, answered) or ""

    def _going_on(self, earlier: str, later: str) -> str | None:
        """Return what `later` adds to `earlier`, or None if it has rewritten that.

        The tags of thinking do not count, since a past turn often loses an empty pair of them.
        """
        if later.startswith(earlier):
            return later[len(earlier) :]
        bare = self._thinking_tags.sub("", earlier)
        if not self._thinking_tags.sub("", later).startswith(bare):
            return None
        end = len(bare)
        for tag in self._thinking_tags.finditer(later):
            if tag.start() < end:
                end += len(tag[0])
        return later[end:]

    def ends(self, turn: str) -> bool:
        """Whether the model would stop where this turn does."""
        return turn.rstrip().endswith(tuple(self.stops))

    def _missing_stop(self, turn: str, following: str) -> str:
        """Return the stop with which the following text begins, if the turn has none."""
        for stop in self.stops:
            if following.lstrip().startswith(stop) and not self.ends(turn):
                return following[: following.index(stop)] + stop
        return ""

    def _find_closing(self) -> str:
        """Find what the template puts after a chat's last turn has ended, as Phi-3's does."""
        last = trial.rendered(self._tokenizer, PLAIN_TURN).partition(ANSWER)[2]
        ends = [last.index(stop) + len(stop) for stop in self.stops if stop in last]
        return last[min(ends) :].lstrip() if ends else ""

    def _find_call_style(self) -> examples.CallStyle:
        for style in examples.CALL_STYLES:
            if ANSWER in trial.rendered(self._tokenizer, style.turn([examples.CALL])):
                return style
        return examples.CallStyle()

    def _for_template(self, message: Message) -> Message:
        """Give calls in the form that the template takes. OpenAI's has the arguments as JSON."""
        calls = message.get("tool_calls")
        if not calls:
            return {key: value for key, value in message.items() if key != "tool_calls"}
        try:
            given = self._call_style.turn(list(map(_with_parsed_arguments, calls)))
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(
                'each of "tool_calls" needs a "function", with a name and its arguments as JSON. '
                f"They are {calls!r:.100}."
            ) from None
        return message | given | {"content": message.get("content") or given["content"]}


def _shared_start(one: str, other: str) -> str:
    """Return what two texts begin with, but no part of a tag, as of `<think>` and `<tool_call>`."""
    if other.startswith(one):
        return one
    shared = os.path.commonprefix([one, other])  # noqa: RUF071
    return re.sub(r"<[^<>\s]{0,40}\Z", "", shared)


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function") or call
    arguments = function["arguments"]
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    own_id = {"id": call["id"]} if call.get("id") else {}
    return own_id | examples.call(function["name"], arguments)
