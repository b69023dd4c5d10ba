"""A sample as a conversation for a person to read."""

import os
import re
from typing import NamedTuple

from rankshift.storage.archives import StoredSample

# An image stands in its prompt as one placeholder, hundreds of times over.
_PLACEHOLDERS = re.compile(r"(<[^<>\s]{1,40}>)\1{3,}")


class Part(NamedTuple):
    by: str
    """One of prompt, context, completion, model, environment and lost."""
    text: str
    note: str = ""
    """Where a sequence begins, in a sample that has several."""

    @property
    def label(self) -> str:
        return f"{self.by} ({self.note})" if self.note else self.by


class _Shown:
    """The sequences so far as a tree of their lines, which finds where a new one forks off."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[int, str], int] = {}
        """Each node's number, by the node before it and its line. The root is -1."""
        self._sequences: list[int] = []
        """For each node, the first sequence that had it."""

    def fork(self, context: str) -> tuple[int, int]:
        """The sequence that begins with the most of these lines, and their length in characters."""
        node = -1
        shared = 0
        for line in context.splitlines(keepends=True):
            if (node, line) not in self._nodes:
                break
            node = self._nodes[node, line]
            shared += len(line)
        return (self._sequences[node] if shared else 0), shared

    def add(self, sequence: int, text: str) -> None:
        node = -1
        for line in text.splitlines(keepends=True):
            node = self._nodes.setdefault((node, line), len(self._sequences))
            if node == len(self._sequences):
                self._sequences.append(sequence)


def conversation(stored: StoredSample) -> list[Part]:
    """All that the model read and wrote. What a sequence repeats of an earlier one is left out."""
    sample = stored.sample
    prompt = stored.group.prompt or ""
    if sample.turns:
        parts = _sequences(prompt, sample.turns_by_sequence())
    else:
        parts = [Part("prompt", prompt)] if prompt else []
        parts.append(Part("completion", sample.text))
    if stored.group.images:
        parts = [_with_short_placeholders(part) for part in parts]
    if sample.lost:
        parts.append(Part("lost", sample.lost))
    return parts


def _with_short_placeholders(part: Part) -> Part:
    if part.by not in ("prompt", "context"):
        return part
    text = _PLACEHOLDERS.sub(lambda run: f"[{len(run[0]) // len(run[1])} x {run[1]}]", part.text)
    return part._replace(text=text)


def _sequences(prompt: str, sequences: list[list[tuple[bool, str]]]) -> list[Part]:
    parts = []
    shown = _Shown()
    for number, turns in enumerate(sequences):
        context = prompt
        if turns and not turns[0][0]:
            context += turns[0][1]
            turns = turns[1:]
        parent, shared = shown.fork(context)
        shown.add(number, context + "".join(text for _, text in turns))
        note = f"sequence {number}" if len(sequences) > 1 else ""
        if shared:
            note += f", which forks from sequence {parent} after {shared:,} characters"
        parts.append(Part("context" if number else "prompt", context[shared:], note))
        parts += [Part("model" if is_own else "environment", text) for is_own, text in turns]
    return parts


def place_of(stored: StoredSample) -> str:
    group = stored.group
    named_set = f", set {stored.set_name}" if stored.set_name else ""
    return f"step {group.step}{named_set}, row {group.row}, sample {stored.number}"


def as_text(stored: StoredSample, shown_prompt: Part | None = None) -> str:
    """Leaves the prompt out if it is `shown_prompt`."""
    sample = stored.sample
    scores = "".join(f"  {name} {score}" for name, score in sample.scores.items())
    lines = [f"=== {place_of(stored)}: reward {sample.reward}{scores}"]
    if not shown_prompt:
        lines += [f"--- image {os.path.abspath(str(each.source))}" for each in stored.group.images]
    for part in conversation(stored):
        if part != shown_prompt:
            lines += [f"--- {part.label}", part.text]
    return printable("\n".join(lines) + "\n")


def printable(text: str) -> str:
    """Escape what is not printable, since a model can write a terminal's control codes."""
    escapes = {
        ord(character): ascii(character)[1:-1]
        for character in set(text)
        if not character.isprintable() and character not in "\n\t"
    }
    return text.translate(escapes)
