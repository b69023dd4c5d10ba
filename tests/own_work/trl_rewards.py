"""Rewards as they are written for TRL's GRPOTrainer."""

import asyncio


def longer(completions, **kwargs):
    return [float(len(completion[0]["content"])) for completion in completions]


async def judge(prompts, completions, task, log_metric, **kwargs):
    await asyncio.sleep(0.01)
    log_metric("judged", len(prompts))
    kwargs["log_extra"]("task", task)
    step = kwargs["trainer_state"].global_step
    return [step + 1 if name == "math" else None for name in task]
