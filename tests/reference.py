"""GRPO as a textbook has it: one process, one sample at a time. It uses nothing of rankshift's."""

import copy
from dataclasses import dataclass
from itertools import groupby

import torch
from transformers import AutoModelForCausalLM


def load_model(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).eval()


def logprobs(model, sample, temperature=1.0):
    prompt, completion = sample["prompt_ids"], sample["completion_ids"]
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return torch.log_softmax(logits / temperature, dim=-1)[range(len(completion)), completion]


def backward(model, groups, temperature=1.0):
    """Leave one step's gradient on the model, and return its loss."""
    tokens = sum(len(sample["completion_ids"]) for group in groups for sample in group)
    loss = 0
    for group in groups:
        rewards = torch.tensor([sample["reward"] for sample in group], dtype=torch.float64)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        for sample, advantage in zip(group, advantages.tolist(), strict=True):
            ratio = (logprobs(model, sample, temperature) - torch.tensor(sample["logprobs"])).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            loss = loss - gain.sum() / tokens
    model.zero_grad()
    loss.backward()
    return loss.item()


@dataclass
class Step:
    loss: float
    grad_norm: float
    clipped_gradient: dict


def replay(config, samples, rates=None):
    """Train on a run's samples. Returns each step, and the model at each version."""
    model, train = load_model(config.model.name), config.train
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=train.learning_rate, weight_decay=train.weight_decay
    )
    steps, versions, size = [], [copy.deepcopy(model)], config.rollout.samples_per_prompt
    for _, of_step in groupby(samples, key=lambda sample: sample["step"]):
        batch = list(of_step)
        groups = [batch[start : start + size] for start in range(0, len(batch), size)]
        loss = backward(model, groups, config.rollout.temperature)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), train.max_grad_norm)
        gradient = {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
        steps.append(Step(loss, norm.item(), gradient))
        optimizer.param_groups[0]["lr"] = rates[len(steps) - 1] if rates else train.learning_rate
        optimizer.step()
        versions.append(copy.deepcopy(model))
    return steps, versions


def distance(found, expected):
    """The relative distance between two sets of named tensors."""
    assert found.keys() == expected.keys()
    error = sum((found[name] - expected[name]).double().square().sum() for name in expected)
    return (error / sum(t.double().square().sum() for t in expected.values())).sqrt().item()
