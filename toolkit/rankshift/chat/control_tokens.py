"""Keeps a text that spells a control token, such as `</s>`, from becoming that token."""

import re
from functools import cached_property
from typing import Any

from rankshift.data.prompts import without_half_pairs

# It stands inside such a spelling while a template renders the text. Encoding cuts the text there.
_BREAK = "RANKSHIFTBREAK"
# The start of the word above, and of the words in chat/examples.py.
_OUR_WORDS = "RANKSHIFT"
_BARS = ("|", "\N{FULLWIDTH VERTICAL LINE}")


class ControlTokens:
    def __init__(self, backend: Any) -> None:
        self._backend = backend

    @cached_property
    def special(self) -> frozenset[str]:
        """The tokens that the tokenizer leaves out of a text when it is asked to."""
        added = self._backend.added_tokens_decoder.values()
        return frozenset(token.content for token in added if token.special)

    @cached_property
    def names(self) -> frozenset[str]:
        """The special tokens, and those that are markup but not marked so, as Qwen's `<think>`."""
        template = str(self._backend.chat_template or "")
        names = set(self.special)
        for token in self._backend.added_tokens_decoder.values():
            is_used = token.content in template or any(bar in token.content for bar in _BARS)
            if token.content.startswith(("<", "[")) and is_used:
                names.add(token.content)
        return frozenset(names)

    @cached_property
    def _first_character(self) -> re.Pattern[str]:
        names = sorted({*self.names, _OUR_WORDS})
        # Some tokenizers have thousands, so most places are ruled out by their one character.
        firsts = re.escape("".join({name[0] for name in names}))
        return re.compile(f"(?=[{firsts}])(?={'|'.join(map(re.escape, names))}).", re.DOTALL)

    def without_special(self, text: str) -> str:
        for token in sorted(self.special):
            text = text.replace(token, "")
        return text

    def escape(self, text: str) -> str:
        """Mark a text so that `encode` gives ordinary tokens for all of it."""
        return self._first_character.sub(lambda found: found[0] + _BREAK, text)

    def escape_all(self, value: Any) -> Any:
        """Escape each text in a value that has come as JSON."""
        if isinstance(value, dict):
            return {self.escape_all(key): self.escape_all(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.escape_all(each) for each in value]
        if isinstance(value, str):
            return self.escape(without_half_pairs(value))
        return value

    def encode(self, text: str, add_special: bool = False, after: str = "") -> list[int]:
        """Tokenize a text, with ordinary tokens for the parts that `escape` has marked.

        `after` is the control token that the text follows, if it does not begin a sequence.
        """
        first, *others = text.split(_BREAK)
        ids = self._after(after, [first]) if after else self._ids([first], add_special)[0]
        if others:
            ids += self._after(min(self.special, default=""), others)
        return ids

    def _after(self, token: str, texts: list[str]) -> list[int]:
        """Tokenize each text as if it followed this token, and join their ids.

        SentencePiece would put a space before a text that it takes for the first.
        """
        (skipped,) = self._ids([token])
        joined = []
        for ids in self._ids([token + text for text in texts]):
            joined += ids[len(skipped) :]
        return joined

    def _ids(self, texts: list[str], add_special: bool = False) -> list[list[int]]:
        return [
            self._backend.encode(text, add_special_tokens=add_special, verbose=False)
            for text in texts
        ]
