"""Samples a second with 256 live episodes on each rank, in `first_done` order.

A call takes 0.1 s at the median and 5 s at worst. The model is tiny and has random weights, so
that calls bound the run. One token in four ends a turn, and the others are each a call.
"""

import argparse
import json
import math
import random
import tempfile
import time
from pathlib import Path
from statistics import mean, median

from slow_tools import TEMPLATE

KEYS, STEPS, LAG, TURNS = 1000, 16, 3, 4


class Table:
    def reset(self, **row: object) -> None:
        self.seen: list[int] = []

    def look_up(self, key: int) -> int:
        """Look a key up.

        Args:
            key: Any number.
        """
        self.seen.append(key)
        time.sleep(min(5, random.Random(key).lognormvariate(math.log(0.1), 1.6)))
        return key


def write_model(folder: Path) -> None:
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({"?": 0, "</s>": 1}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    calls = (json.dumps({"name": "look_up", "arguments": {"key": key}}) for key in range(KEYS))
    tokenizer.add_tokens([f"<tool_call>{call}</tool_call>" for call in calls])
    tokenizer.add_tokens(["look_up", "314159"])
    tokenizer.add_tokens(ends := [f"<end {n}>" for n in range(KEYS // 3)])
    tokenizer.chat_template = TEMPLATE
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama", vocab_size=len(tokenizer), intermediate_size=64, **sizes)
    )
    model.generation_config.eos_token_id = [1, *tokenizer.convert_tokens_to_ids(ends)]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def rate_while_full(run: dict) -> float:
    """Samples a second from when the first groups have left until the last ones begin."""
    ends = sorted(
        s["ts"] + s["dur"] for s in run["spans"] if (s["name"], s["tid"]) == ("update", 0)
    )
    return run["samples"] / STEPS * (STEPS - 2 * LAG - 2) / (ends[-LAG - 2] - ends[LAG]) * 1e6


def config_in(root: Path) -> dict:
    """Write the data into this folder, which has the model."""
    (root / "data.csv").write_text("prompt\n" + "".join(f"Look up {n}.\n" for n in range(99)))
    return {
        "steps": STEPS,
        "model": {"name": f"{root}/model"},
        "data": {"path": f"{root}/data.csv"},
        "rewards": f"{Path(__file__).with_name('slow_tools.py')}:checksum",
        "tools": {"environment": f"{__file__}:Table", "max_turns": TURNS, "processes": 128},
        "rollout": {
            "order": "first_done",
            "prompts_per_step": 16,
            "max_new_tokens": 128,
            "lag": LAG,
        },
        "ranks": {"workers": 2, "threads": 1},
    }


def main() -> None:
    # Not at the top, because helpers import this file.
    import measure

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_model((root := Path(scratch)) / "model")
        config = config_in(root)
        runs = [measure.run_rankshift(config) for _ in range(args.repeats)]
    full = median(map(rate_while_full, runs))
    whole = median(run["samples"] / run["wall_seconds"] for run in runs)
    calls = mean(line["tools/call_frequency"] for line in runs[0]["metrics"])
    peak_gib = max(run["peak_bytes"] for run in runs) / 2**30
    print(f"measured, medians of {args.repeats}, 2 ranks")
    print(
        f"{full:.1f} samples/s while full, {whole:.1f} with the start and end, "
        f"{calls:.1f} calls a sample, {peak_gib:.1f} GiB"
    )


if __name__ == "__main__":
    main()
