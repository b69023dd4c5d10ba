"""Reward functions of your own: each gets one group's samples, and returns a score for each."""

import re


def shows_work(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """Up to 0.2, by how many words and numbers a completion shares with the worked solution."""
    scores = []
    for completion, solution in zip(completions, answer, strict=True):
        found, wanted = (set(re.findall(r"\w+", text.lower())) for text in (completion, solution))
        scores.append(0.2 * len(found & wanted) / len(found | wanted))
    return scores


def calls_a_tool(completions: list[list[dict[str, str]]]) -> list[float]:
    """With tools, a completion is the list of its turns and of the tools' results."""
    return [float(any(message["role"] == "tool" for message in chat)) for chat in completions]
