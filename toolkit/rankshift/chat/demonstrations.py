"""Renders supervised rows, each as the text that the model is given and the text it is to say."""

from collections.abc import Iterator

from rankshift.chat.mask import ChatMask, MaskedText
from rankshift.chat.tokenizer import Tokenizer
from rankshift.data.prompts import UnfitError, template_settings, text_of
from rankshift.data.rows import Row
from rankshift.errors import InputError
from rankshift.samples.task import Message, Prompt

_THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")
# So much of a text's start shows whether a template has written it.
_SOUGHT_CHARACTERS = 24


class Demonstrations:
    """Safe to call from several threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.backend.is_fast:
            raise InputError("train.loss=sft needs a model whose tokenizer has a tokenizer.json.")
        self._tokenizer = tokenizer
        self._mask = ChatMask(tokenizer)

    def render(self, prompt: Prompt, completion: Prompt | None, row: Row) -> list[MaskedText]:
        """Return a row's contexts. Without a completion, the prompt is the whole chat."""
        given = self._tokenizer.for_model(prompt, not isinstance(completion, str), row)
        if isinstance(given, str):
            assert isinstance(completion, str)
            return [self._without_a_template(given, completion)]
        settings = template_settings(row)
        if completion is None:
            return self._mask.of([], given, **settings)
        turns = self._tokenizer.for_model(_as_turns(completion))
        assert not isinstance(turns, str)
        return self._mask.of(given, turns, **settings)

    def _without_a_template(self, prompt: str, completion: str) -> MaskedText:
        backend = self._tokenizer.backend
        if not self._mask.ends(completion):
            completion += backend.eos_token or ""
        has_bos = backend.bos_token and prompt.startswith(backend.bos_token)
        return MaskedText([(False, prompt), (True, completion)], adds_special=not has_bos)

    def doubt(self, answer: Prompt, contexts: list[MaskedText]) -> str | None:
        """Say what of a completion or a chat is not trained. Refuses if that is a whole turn."""
        said = [text for context in contexts for text in context.said]
        turns = [turn for turn in _as_turns(answer) if turn["role"] == "assistant"]
        if not (said and turns):
            raise UnfitError("the assistant says nothing that could be trained.")
        rendered = "".join(context.text for context in contexts)
        doubts = []
        for turn in turns:
            parts = list(self._parts_of(turn))
            lost = [name for name, text in parts if text[:_SOUGHT_CHARACTERS] not in rendered]
            if lost and len(lost) == len(parts):
                raise UnfitError(
                    f"the chat template leaves out the assistant's {lost[0]}. Set "
                    "model.chat_template."
                )
            doubts += [f"the chat template leaves out the assistant's {name}" for name in lost]
        if not (self._mask.ends(said[-1]) or turns[-1].get("tool_calls")):
            doubts.append("the turn does not end with a token at which the model stops")
        return doubts[0] if doubts else None

    def _parts_of(self, turn: Message) -> Iterator[tuple[str, str]]:
        """Yield each part of a message that a template could leave out, with a name for it."""
        tags = self._mask.thinking
        thinking, _, answer = str(text_of(turn) or "").rpartition(tags.closing)
        parts = [("answer", answer), ("thinking", thinking.rpartition(tags.opening)[2])]
        parts += [("thinking", turn.get(key) or "") for key in _THINKING_KEYS]
        for call in turn.get("tool_calls") or ():
            parts.append(("tool call", (call.get("function") or call)["name"]))
        for name, text in parts:
            if isinstance(text, str) and text.strip():
                yield name, text.strip()


def _as_turns(completion: Prompt) -> list[Message]:
    if isinstance(completion, str):
        return [{"role": "assistant", "content": completion}]
    return completion
