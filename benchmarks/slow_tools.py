"""Compares the policies on multi-turn rollouts whose tool takes 2 s a call.

The model has pythia-14m's shape and random weights. One token in 50 is a whole tool call and one
in 25 ends a turn, so about a third of the turns call the tool.
"""

import argparse
import json
import os
import tempfile
import time
import zlib
from itertools import product
from pathlib import Path
from statistics import mean

TEMPLATE = (
    "Tools: {{ tools | map(attribute='function.name') | join(' ') }}"
    "{% for m in messages %} {{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}"
    "{{ ' assistant:' if add_generation_prompt }}"
)


def look_up(key: int) -> int:
    """Look a key up, slowly.

    Args:
        key: Any number.
    """
    time.sleep(2)
    return key


def checksum(completion_ids: list[list[int]]) -> list[float]:
    return [zlib.crc32(bytes(str(ids), "ascii")) / 2**32 for ids in completion_ids]


def write_model(folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name := "EleutherAI/pythia-14m")
    calls = (json.dumps({"name": "look_up", "arguments": {"key": key}}) for key in range(1025))
    tokenizer.add_tokens([f"<tool_call>{call}</tool_call>" for call in calls])
    tokenizer.chat_template = TEMPLATE
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(name, vocab_size=len(tokenizer))
    )
    model.generation_config.eos_token_id = list(range(40_000, 42_050))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main() -> None:
    # Not at the top, because helpers import this file.
    import elasticity
    import rankshift
    from rankshift.storage.run_folder import RunFolder

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--lag", type=int, default=1)
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: elasticity.CORES])
    with tempfile.TemporaryDirectory() as scratch:
        write_model((root := Path(scratch)) / "model")
        (root / "data.csv").write_text("prompt\n" + "".join(f"Look up {n}.\n" for n in range(99)))
        base = {
            "output": root / "warm-up",
            "steps": 8,
            "model": {"name": root / "model", "dtype": "float32"},
            "data": {"path": root / "data.csv"},
            "rewards": f"{__file__}:checksum",
            "tools": {"functions": f"{__file__}:look_up", "max_turns": 3, "processes": 32},
            "rollout": {"prompts_per_step": 8, "max_new_tokens": 96, "lag": args.lag},
            "ranks": {"threads": 1},
        }
        configs = [rankshift.load_config(base, ["steps=1"])]
        for repeat, (policy, settings) in product(
            range(args.repeats), elasticity.policies(2).items()
        ):
            output = elasticity.folder_of(root, "slow_tools", policy, repeat)
            configs.append(rankshift.load_config(base, [f"output={output}", *settings]))
        elasticity.run_all(configs, 2, root)
        elasticity.print_results(root, ["slow_tools"], 2, args.repeats, elasticity.policies(2))
        lines = RunFolder(configs[-1].output).read_metrics()
        for name in ("tools/call_frequency", "completions/mean_length"):
            print(f"{name}: {mean(line[name] for line in lines):.2f}")


if __name__ == "__main__":
    main()
