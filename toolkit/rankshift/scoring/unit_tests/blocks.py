"""Finds the code in an answer that is written in Markdown."""

import re
import textwrap
from typing import Any, NamedTuple

_PYTHON = ("", "python", "python3", "py")


class _Block(NamedTuple):
    fence: str
    language: str
    lines: list[str]


def _blocks(text: str) -> tuple[list[_Block], bool]:
    """Return a text's fenced blocks, and whether the last one is still open."""
    blocks: list[_Block] = []
    is_open = False
    for line in text.split("\n"):
        if is_open:
            is_open = not line.rstrip().endswith(blocks[-1].fence)
            blocks[-1].lines.append(line if is_open else line.rstrip().rstrip("`"))
            continue
        before, fence, after = line.partition("```")
        opening = re.fullmatch(r"(`*)([\w+#-]*)(?: [^`]*)?", after.strip())
        # In a sentence, a fence opens a block only if no more than a language follows it.
        if fence and opening and not (before.strip() and " " in after.strip()):
            blocks.append(_Block(fence + opening[1], opening[2].lower(), []))
            is_open = True
    return blocks, is_open


def last_block(text: str) -> str | None:
    """Return the last block that is marked as Python, or not marked at all."""
    blocks, _ = _blocks(text)
    for block in reversed(blocks):
        code = textwrap.dedent("\n".join(block.lines))
        if block.language in _PYTHON and code.strip():
            return code
    return None


def open_block(prompt: str | list[dict[str, Any]]) -> str:
    """Return the start of a block of code, if the prompt ends inside one."""
    text = prompt
    if not isinstance(prompt, str):
        text = prompt[-1]["content"] if prompt and prompt[-1]["role"] == "assistant" else ""
    blocks, is_open = _blocks(text if isinstance(text, str) else "")
    if not is_open:
        return ""
    last = blocks[-1]
    return "\n".join([last.fence + last.language, *last.lines])
