"""A sample as text for a person to read."""

from typing import Any


def as_text(sample: dict[str, Any]) -> str:
    scores = "".join(f"  {name} {score}" for name, score in sample["rewards"].items())
    turns = sample.get("turns") or [{"by": "completion", "text": sample["completion"]}]
    place = f"step {sample['step']}, row {sample['row']}, sample {sample['sample']}"
    lines = [f"=== {place}: reward {sample['reward']}{scores}"]
    if sample["prompt"]:
        lines += ["--- prompt", sample["prompt"]]
    for turn in turns:
        lines.append(f"--- {turn['by']}\n{turn['text']}")
    if "lost" in sample:
        lines += ["--- lost", sample["lost"]]
    text = "\n".join(lines) + "\n"
    return "".join(map(_printable, text))


def _printable(character: str) -> str:
    """The character or its escape, since a model can write a terminal's control codes."""
    if character.isprintable() or character in "\n\t":
        return character
    return ascii(character)[1:-1]
