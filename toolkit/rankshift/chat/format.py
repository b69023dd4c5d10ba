"""Reads a model's turns, and renders what comes between them, in the model's own format."""

from bisect import bisect_left
from functools import cached_property
from typing import Any

import numpy as np

from rankshift.chat import examples, trial
from rankshift.chat.examples import ANSWER, RESULT, USER_TURN
from rankshift.chat.history import History
from rankshift.chat.reader import Reader
from rankshift.chat.thinking import find_thinking_tags
from rankshift.chat.tokenizer import Tokenizer
from rankshift.data.prompts import template_settings
from rankshift.data.rows import Row
from rankshift.errors import InputError
from rankshift.samples.task import Message
from rankshift.samples.turn import Call, Turn

# Enough to hold the tag that opens the thinking, even if each of its bytes is a token.
_TAIL_TOKENS = 48


class ChatFormat:
    """The format that a model's chat template shows. Safe to call from several threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        """With tools, it refuses a template whose calls cannot be read back."""
        self.tokenizer = tokenizer
        example = trial.rendered(tokenizer, examples.THINKING_TURN)
        self._thinking = find_thinking_tags(str(tokenizer.backend.chat_template), example)
        self._turn_end = trial.find_turn_end(tokenizer)
        self._between_turns = trial.find_tags_between_turns(tokenizer, self._thinking)
        added = tokenizer.backend.get_added_vocab()
        self._stops = {text for text, token in added.items() if token in tokenizer.eos_ids}
        self.stop_ids = tokenizer.eos_ids
        """The tokens that end a turn. A model's own files may lack the one that ends a call."""
        self._calling: trial.Calling | None = None
        if tokenizer.tools:
            self._calling = trial.find_calling(tokenizer, self._thinking, self._stops)
            stop = self._calling.form.stop
            if stop:
                self._stops.add(stop)
            if stop in added:
                self.stop_ids |= {added[stop]}
        form = self._calling.form if self._calling else None
        self._reader = Reader(self._thinking, form, tokenizer.tools, self._markup_in(example))

    @cached_property
    def history(self) -> History:
        return History(self.tokenizer, self._thinking, self._calling)

    def stop_ids_with_tools(self) -> frozenset[int]:
        """Return the tokens that end a turn, whichever tools an agent brings."""
        try:
            return ChatFormat(self.tokenizer.with_tools([examples.TOOL])).stop_ids
        except InputError:
            return self.stop_ids

    def _markup_in(self, example: str) -> list[str]:
        """Return the special tokens that the template puts around the parts of a turn."""
        thinking_tags = set()
        for tags in self._thinking:
            thinking_tags |= {tags.opening, tags.closing}
        after_answer = example.partition(ANSWER)[2]
        markup = []
        for token in sorted(self.tokenizer.control_tokens.special):
            searched = after_answer if token in thinking_tags else example
            if token in searched:
                markup.append(token)
        return markup

    def check(self) -> None:
        """Refuse a template that cannot answer a turn, or would hide the answer from the model."""
        if self._calling:
            call = examples.call(self.tokenizer.tools[0]["function"]["name"], {})
            turn = Turn(calls=[call])
            reply = {"role": "tool", "name": call["function"]["name"], "content": RESULT}
        else:
            turn = Turn()
            reply = {"role": "user", "content": RESULT}
        stop_id = min(self.stop_ids, default=None)
        empty = reply | {"content": ""}
        if self.reply_ids(turn, stop_id, [reply]) == self.reply_ids(turn, stop_id, [empty]):
            raise InputError(
                f"the chat template does not show a {reply['role']}'s reply. {trial.REMEDY}"
            )

    def read(
        self, ids: list[int], context: list[int] | np.ndarray, until: str | None = None
    ) -> Turn:
        """Read the ids of one turn, which the model has sampled after those of `context`.

        The text from `until` on is left out.
        """
        spoken = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        text = self.tokenizer.decode(spoken, skip_special=False)
        if until:
            text = text.partition(until)[0]
        turn = self._reader.read(self._open_thinking(context) + text)
        if turn.is_still_thinking:
            turn.thinking_tokens = len(ids)
        elif turn.thinking_end:
            turn.thinking_tokens = self._tokens_before(spoken, len(turn.text) - turn.thinking_end)
        if not self.tokenizer.keeps_special:
            strip = self.tokenizer.control_tokens.without_special
            turn.text = strip(turn.text)
            turn.thinking = strip(turn.thinking)
            turn.answer = strip(turn.answer)
            turn.padded_answer = strip(turn.padded_answer)
        return turn

    def _open_thinking(self, context: list[int] | np.ndarray) -> str:
        """Return the context's end, from the tag on, if the model goes on inside its thinking."""
        may_be_begun = self.tokenizer.continues_turns
        tail = context if may_be_begun else context[-_TAIL_TOKENS:]
        text = self.tokenizer.decode(np.asarray(tail).tolist(), skip_special=False)
        for tags in self._thinking:
            _, opening, after = text.rpartition(tags.opening)
            if not opening:
                continue
            # A prompt may name the tag in an earlier message, as in "Begin with <think>".
            is_over = any(end in after for end in (tags.closing, *self._between_turns))
            if not after.strip() or (may_be_begun and not is_over):
                return opening + after
        return ""

    def _tokens_before(self, ids: list[int], characters: int) -> int:
        """Count the ids that come before the last so many characters of their text."""

        def is_in_those(start: int) -> bool:
            return len(self.tokenizer.decode(ids[start:], skip_special=False)) <= characters

        return bisect_left(range(len(ids)), True, key=is_in_those)

    def reply_ids(
        self, turn: Turn, stop_id: int | None, replies: list[Message], row: Row | None = None
    ) -> list[int]:
        """Return the ids between a turn and the model's next. `stop_id` is None if it was cut.

        `replies` begins with a result for each of the turn's calls. The ids are cut from a made-up
        chat, so that no real turn is rendered or encoded again.
        """
        settings = template_settings(row or {})
        made_up, replies = self._made_up(turn.calls, replies)
        alone = self._after_answer([made_up], settings, for_reply=False)
        answered = self._after_answer([made_up, *replies], settings, for_reply=True)
        # What follows the mark and is still the model's own, such as the end of a call.
        own = trial.before_stop(alone, self._stops, self._turn_end)
        if stop_id is None and not turn.calls:
            own = ""
        if not answered.startswith(own):
            raise InputError(f"the chat template rewrites an answered turn. {trial.REMEDY}")
        text = answered.removeprefix(own)
        stop = "" if stop_id is None else self.tokenizer.decode([stop_id], skip_special=False)
        # The stop that was sampled stands for the template's. Any other belongs to the reply.
        if stop in self._stops and text.startswith(stop):
            text = text.removeprefix(stop)
        elif stop_id is not None:
            text = text.removeprefix(self._turn_end)
        return self.tokenizer.encode_rendered(text, after=stop if stop in self._stops else "")

    def _made_up(self, calls: list[Call], replies: list[Message]) -> tuple[Message, list[Message]]:
        """Return a stand-in for the model's turn, and the replies as the template needs them."""
        if not (calls and self._calling):
            return examples.PLAIN_TURN, self.history.for_template(replies)
        escape = self.tokenizer.control_tokens.escape_all
        results = escape(replies[: len(calls)])
        stand_ins = []
        for number, (call, result) in enumerate(zip(calls, results, strict=True)):
            result["name"] = escape(call["function"]["name"])
            result["tool_call_id"] = call.get("id", examples.call_id(number))
            stand_in = examples.call(result["name"], {"text": ANSWER})
            stand_ins.append(stand_in | {"id": result["tool_call_id"]})
        replies = results + self.history.for_template(replies[len(calls) :])
        if self._calling.style is None:
            return examples.PLAIN_TURN, replies
        if not self._calling.writes_several:
            stand_ins = stand_ins[:1]
        return self._calling.style.turn(stand_ins), replies

    def _after_answer(self, turns: list[Message], settings: dict[str, Any], for_reply: bool) -> str:
        """Render a made-up chat, and return what follows the model's answer in it."""
        text = self.tokenizer.render([USER_TURN, *turns], for_reply, **settings)
        _, mark, after = text.rpartition(ANSWER)
        if not mark:
            raise InputError(f"the chat template does not show the model's turns. {trial.REMEDY}")
        return after
