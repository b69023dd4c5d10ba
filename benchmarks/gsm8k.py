"""GSM8K's training set (Cobbe et al., 2021, MIT licence), as a file that any contender can read."""

import json
from pathlib import Path

HUB_NAME = "openai/gsm8k"
HELP = f"GSM8K's train.jsonl; by default {HUB_NAME} is downloaded from the hub"


def training_file(given: Path | None, scratch: Path) -> Path:
    """The file that the user gave, or else the hub's rows, written as JSONL into `scratch`."""
    if given is not None:
        return given.resolve()
    # Not at the top, because a run on a local file does without the library.
    import datasets

    rows = datasets.load_dataset(HUB_NAME, "main", split="train")
    path = scratch / "gsm8k.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
