"""An agent on the `openai` package against the same task as an environment, side by side.

The task is that of environments.py, with 256 live episodes on each rank. Its model costs almost
nothing, so that the two cores go to the episodes themselves. `--model pythia` takes that of
slow_tools.py, which has pythia-14m's shape.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import mean, median

import openai

import environments
import slow_tools

PARAMETERS = {"type": "object", "properties": {"key": {"type": "integer"}}, "required": ["key"]}
LOOK_UP = {"name": "look_up", "description": "Look a key up.", "parameters": PARAMETERS}
MODELS = {"tiny": environments.write_model, "pythia": slow_tools.write_model}


def agent(base_url: str, api_key: str, prompt: str) -> None:
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    table = environments.Table()
    table.reset()
    tools = [{"type": "function", "function": LOOK_UP}]
    messages = [{"role": "user", "content": prompt}]
    for turn in range(1, environments.TURNS + 1):
        try:
            answer = client.chat.completions.create(model="policy", messages=messages, tools=tools)
        except openai.BadRequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return
        (choice,) = answer.choices
        if choice.finish_reason != "tool_calls" or turn == environments.TURNS:
            return
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            result = table.look_up(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})


def main() -> None:
    # Not at the top, because helpers import this file.
    import measure

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="tiny")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        MODELS[args.model](root / "model")
        as_environment = environments.config_in(root)
        as_agent = as_environment | {"tools": {}, "agent": {"function": f"{__file__}:agent"}}
        runs = {"environment": [], "agent": []}
        for _ in range(args.repeats):
            runs["environment"].append(measure.run_rankshift(as_environment))
            runs["agent"].append(measure.run_rankshift(as_agent))
    print(f"measured, medians of {args.repeats}, 2 ranks")
    rates = {}
    for name, own in runs.items():
        rates[name] = median(map(environments.rate_while_full, own))
        lines = own[0]["metrics"]
        turns = mean(line["tools/mean_turns"] for line in lines)
        tokens = mean(line["completions/mean_length"] for line in lines)
        lost = sum(line["lost_samples"] for line in lines)
        peak_gib = max(run["peak_bytes"] for run in own) / 2**30
        print(
            f"{name}: {rates[name]:.1f} samples/s while full, {turns:.2f} turns and {tokens:.1f} "
            f"tokens a sample, {lost} lost, {peak_gib:.1f} GiB"
        )
    print(f"the agent reaches {rates['agent'] / rates['environment']:.0%}")


if __name__ == "__main__":
    main()
