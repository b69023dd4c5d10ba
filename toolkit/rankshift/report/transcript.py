"""A sample as text for a person to read."""

from typing import Any


def as_text(sample: dict[str, Any]) -> str:
    scores = "".join(f"  {name} {score}" for name, score in sample["rewards"].items())
    turns = sample.get("turns") or [{"by": "completion", "text": sample["completion"]}]
    lines = [
        f"=== step {sample['step']}, row {sample['row']}, sample {sample['sample']}: "
        f"reward {sample['reward']}{scores}",
        *(["--- prompt", sample["prompt"]] if sample["prompt"] else []),
        *(f"--- {turn['by']}\n{turn['text']}" for turn in turns),
        *(["--- lost", sample["lost"]] if "lost" in sample else []),
        "",
    ]
    # A model can write a terminal's control codes.
    return "".join(
        c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in "\n".join(lines)
    )
