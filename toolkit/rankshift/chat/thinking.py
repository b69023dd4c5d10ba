"""The tags between which models think."""

import re
from typing import NamedTuple

from rankshift.chat.examples import TAG, THOUGHT


class ThinkingTags(NamedTuple):
    opening: str
    closing: str
    markup: str = ""
    """A pattern for what else the format puts between the parts of a turn. It is no one's text."""


THINK = ThinkingTags("<think>", "</think>")
"""These count for every model, since a prompt can ask any model to use them."""

# Those that cannot be told from a rendered turn, where one tag stands on each side of the thinking.
_KNOWN = (
    # Gemma 4
    ThinkingTags("<|channel>thought", "<channel|>"),
    # gpt-oss
    ThinkingTags(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        r"<\|start\|>assistant|<\|channel\|>[\w<|> ]{1,40}?<\|message\|>|<\|end\|>",
    ),
    # Muse
    ThinkingTags(
        "to=self<|message|>",
        "<|eom|>",
        r"<\|start\|>assistant|to=[\w.-]{1,128}<\|message\|>|<\|eom\|>",
    ),
    # Command R7B's template shows them only in a turn with calls.
    ThinkingTags(
        "<|START_THINKING|>", "<|END_THINKING|>", r"<\|(?:START|END)_(?:RESPONSE|TEXT)\|>"
    ),
    # Magistral names them only in its system prompt.
    ThinkingTags("[THINK]", "[/THINK]"),
)


def find_thinking_tags(template: str, example: str) -> list[ThinkingTags]:
    """Find a chat template's tags, given its source and how it renders a turn that thinks."""
    for tags in _KNOWN:
        if tags.opening in template or tags.opening in example:
            return [tags, THINK]
    around = re.search(rf"({TAG})\s*{THOUGHT}\s*({TAG})", example)
    if around is None or around[1] == THINK.opening:
        return [THINK]
    return [ThinkingTags(around[1], around[2]), THINK]
