"""An episode's calls, as a tree in which each goes on from an earlier one, and its sample."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from rankshift.samples.sample import Sample, Transcript
from rankshift.samples.sequence import TokenSequence
from rankshift.samples.task import Message, Prompt
from rankshift.samples.turn import Turn


@dataclass(eq=False)
class Node:
    """One call. It holds only what it adds to its parent, so that memory grows linearly."""

    parent: "Node | None"
    messages: list[Message]
    """Those that have come since its parent's turn."""
    reply: TokenSequence
    """Their tokens. Empty without a parent."""
    opening: TokenSequence | None
    """Its whole context, if it begins a sequence."""
    sampled: TokenSequence = field(default_factory=lambda: TokenSequence.given([]))
    turn: Turn = field(default_factory=Turn)
    is_whole: bool = False
    """Whether its turn has ended by itself, or where the agent has asked."""
    is_continued: bool = False

    @property
    def conversation(self) -> list["Node"]:
        """The calls that lead to it, and itself."""
        nodes = [self]
        while nodes[-1].parent:
            nodes.append(nodes[-1].parent)
        return nodes[::-1]

    @property
    def sequence(self) -> list["Node"]:
        """Those of them that are in its own context."""
        nodes = self.conversation
        first = max(number for number, node in enumerate(nodes) if node.opening is not None)
        return nodes[first:]

    @property
    def given(self) -> TokenSequence:
        """What stands right before its turn, in its sequence."""
        return self.reply if self.opening is None else self.opening

    def ids(self) -> np.ndarray:
        """Its context, followed by its turn once that is sampled."""
        parts = [part.ids for node in self.sequence for part in (node.given, node.sampled)]
        return np.concatenate(parts)

    def completion_tokens(self) -> int:
        """Count all that its conversation has gained since the first prompt."""
        return sum(len(node.reply) + len(node.sampled) for node in self.conversation)


def to_sample(nodes: list[Node], prompt: Prompt, same_bits: bool) -> Sample:
    """Make a sample of an episode's calls, which are given in the order of their answers."""
    parents = {node.parent for node in nodes}
    leaves = [node for node in nodes if node not in parents]
    if not leaves:
        return Sample([], transcript=Transcript(prompt, TokenSequence.given([]), [], []))
    if same_bits:
        leaves = _in_order_of_content(leaves)
    last = leaves[-1]
    counts = Counter(
        turns=len(nodes),
        later_calls=len(nodes) - 1,
        forks=len(leaves) - 1,
        thinking_tokens=sum(node.turn.thinking_tokens for node in nodes),
        still_thinking=int(last.turn.is_still_thinking),
        read_calls=sum(len(node.turn.calls) for node in nodes if node.is_whole),
        unread_calls=sum(node.turn.unread_calls for node in nodes if node.is_whole),
    )
    return Sample(_sequences(leaves), last.is_whole, transcript=_transcript(last), counts=counts)


def _in_order_of_content(leaves: list[Node]) -> list[Node]:
    """Sort conversations without the clock: one whose answer another has read comes earlier."""
    texts = {leaf: _all_read(leaf) for leaf in leaves}

    def place(leaf: Node) -> tuple[bool, int, bytes]:
        answer = leaf.turn.answer.strip()
        others = [text for other, text in texts.items() if other is not leaf]
        is_read = bool(answer) and any(answer in text for text in others)
        ids = leaf.ids()
        return not is_read, len(ids), ids.tobytes()

    return sorted(leaves, key=place)


def _all_read(leaf: Node) -> str:
    return "\n".join(each["content"] for node in leaf.conversation for each in node.messages)


def _sequences(leaves: list[Node]) -> list[TokenSequence]:
    """A turn from which several calls go on is trained in the first sequence that holds it."""
    ends: dict[Node, None] = {}
    for leaf in leaves:
        for node in leaf.conversation:
            if node.parent and node.opening is not None:
                ends[node.parent] = None
        ends[leaf] = None
    trained: set[Node] = set()
    sequences = []
    for end in ends:
        if end in trained:
            continue
        pieces = []
        for node in end.sequence:
            turn = TokenSequence.given(node.sampled.ids) if node in trained else node.sampled
            pieces += [node.given, turn]
            trained.add(node)
        sequences.append(TokenSequence.closed(pieces))
    return sequences


def _transcript(last: Node) -> Transcript:
    first, *later = last.conversation
    pieces = [first.sampled]
    messages = [first.turn.message]
    for node in later:
        pieces += [node.reply, node.sampled]
        messages += [*node.messages, node.turn.message]
    said = [node.turn for node in last.conversation]
    return Transcript(first.messages, TokenSequence.join(pieces), said, messages)
