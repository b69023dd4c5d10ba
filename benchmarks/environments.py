"""256 live episodes a rank in `first_done` order, beside the same calls as tools on the release.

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

KEYS, STEPS, LAG = 1000, 16, 3


def look_up(key: int) -> int:
    """Look a key up.

    Args:
        key: Any number.
    """
    time.sleep(min(5, random.Random(key).lognormvariate(math.log(0.1), 1.6)))
    return key


class Table:
    def reset(self, **row: object) -> None:
        self.seen: list[int] = []

    def look_up(self, key: int) -> int:
        """Look a key up.

        Args:
            key: Any number.
        """
        self.seen.append(key)
        return look_up(key)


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


def main() -> None:
    # Not at the top, because helpers import this file.
    import measure

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_model((root := Path(scratch)) / "model")
        (root / "data.csv").write_text("prompt\n" + "".join(f"Look up {n}.\n" for n in range(99)))
        config = {
            "steps": STEPS,
            "model": {"name": f"{root}/model"},
            "data": {"path": f"{root}/data.csv"},
            "rewards": f"{Path(__file__).with_name('slow_tools.py')}:checksum",
            "tools": {"max_turns": 4, "processes": 128},
            "rollout": {"prompts_per_step": 16, "max_new_tokens": 128, "lag": LAG},
            "ranks": {"workers": 2, "threads": 1},
        }
        ways = {
            "tools, on the release": (
                [f"tools.functions={__file__}:look_up"],
                measure.release(root),
            ),
            "environments, first_done": (
                [f"tools.environment={__file__}:Table", "rollout.order=first_done"],
                None,
            ),
        }
        runs: dict[str, list[dict]] = {name: [] for name in ways}
        for name, (settings, env) in list(ways.items()) * args.repeats:
            runs[name].append(measure.run_rankshift(config, *settings, env=env))
    print(f"measured, medians of {args.repeats}, 2 ranks")
    first = None
    for name, own in runs.items():
        full = median(map(rate_while_full, own))
        whole = median(run["samples"] / run["wall_seconds"] for run in own)
        first = first or (full, whole)
        calls = mean(line["tools/call_frequency"] for line in own[0]["metrics"])
        print(
            f"{name:26}{full:6.1f} samples/s while full ({full / first[0]:.2f}x), {whole:.1f} with "
            f"the start and end ({whole / first[1]:.2f}x), {calls:.1f} calls a sample, "
            f"{max(run['peak_bytes'] for run in own) / 2**30:.1f} GiB"
        )


if __name__ == "__main__":
    main()
